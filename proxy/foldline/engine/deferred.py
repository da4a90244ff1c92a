"""Bookkeeping that waits until the client has its answer.

A client on the same machine often can't run until this process goes idle, so work done just after the last byte is
written still delays it. The next request runs what is waiting first, so it never sees stale state.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context

from foldline import faults

_DELAY_SECONDS = 0.002


class Deferred:
    """A queue of small tasks. Each runs in the context that added it, so its logs carry that request's id."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Context, Callable[[], object]]] = deque()

    def add(self, work: Callable[[], object]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, self.run)
        self._waiting.append((copy_context(), work))

    def run(self) -> None:
        while self._waiting:
            context, work = self._waiting.popleft()
            try:
                context.run(work)
            except Exception as error:
                context.run(faults.report, "request_failed", error)
