"""The command's process. It shares this one's files, terminal and process group, so job control needs no help."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NoReturn

from foldline.console.wording import one_line
from foldline.store import keys

NOT_RUNNABLE, NOT_FOUND = 126, 127
_TYPED = ("SIGINT", "SIGQUIT")  # a terminal sends these to the whole group
_PASSED_ON = (*_TYPED, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class LaunchError(Exception):
    """The command could not be started. `status` is what a shell would give."""

    def __init__(self, name: str, error: OSError) -> None:
        missing = isinstance(error, FileNotFoundError)
        super().__init__(f"{one_line(name)}: {'command not found' if missing else error.strerror}")
        self.status = NOT_FOUND if missing else NOT_RUNNABLE


async def run(command: list[str], variables: dict[str, str]) -> int:
    """Runs the command, and returns its exit code or minus the signal that killed it.

    From here on, the signals in `_PASSED_ON` go to the command and no longer stop this process.
    """
    loop = asyncio.get_running_loop()

    def pass_on(number: int, _frame: object) -> None:
        if not (loop.is_closed() or (signal.Signals(number).name in _TYPED and _has_the_keyboard())):
            loop.call_soon_threadsafe(lambda: process.send_signal(number))  # by then it has started

    for number in signal.Signals:
        if number.name in _PASSED_ON and signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, pass_on)
    # An agent may print its environment for the model to read.
    inherited = {name: value for name, value in os.environ.items() if name not in (keys.KEY, keys.OLD_KEY)}
    try:
        process = subprocess.Popen(command, env=inherited | variables, close_fds=False)  # noqa: ASYNC220
    except OSError as error:
        raise LaunchError(command[0], error) from None
    return await asyncio.to_thread(process.wait)


def _has_the_keyboard() -> bool:
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def end_as(status: int) -> NoReturn:
    """Exits as the command did, by the same signal if one killed it.

    A shell needs that to stop its script on Ctrl-C.
    """
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file of this process would hold credentials
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(128 - status if status < 0 else status)
