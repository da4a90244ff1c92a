"""Bookkeeping that waits until the client has its answer.

A client on the same machine often can't run until this process goes idle, so work done just after the last byte is
written still delays it. The next request settles what is waiting first, so it never sees stale state.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from foldline import faults

_DELAY_SECONDS = 0.002


class Afterwards:
    def __init__(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()

    def add(self, work: Callable[[], object]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, self.settle)
        self._waiting.append(work)

    def settle(self) -> None:
        while self._waiting:
            try:
                self._waiting.popleft()()
            except Exception as error:
                faults.report("request_failed", error)
