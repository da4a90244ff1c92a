"""Foldline lets a request go on past a fault of its own or of its store, which must not pass for success in a test.

A proxy in this process shows such a fault in its metrics, and one in another process in its log.
"""

import re
from pathlib import Path

from prometheus_client import REGISTRY

_SIGNS = {
    # An error event that describes an exception, an exception that nothing caught, or `foldline run`'s closing line.
    "foldline": re.compile(r'"error":"\w+ < .*"level":"error"|^Traceback \(|never retrieved|^foldline: .*\d faults?;'),
    "store": re.compile(r'"event":"store_(failed|writes_lost)"'),
}
_logs = []


def watch(log):
    """Has the current test's guard read a process's standard error: a text, or a file that may still be growing."""
    _logs.append(log)


def counted(part):
    return REGISTRY.get_sample_value("foldline_faults_total", {"part": part}) or 0


class Guard:
    """Finds the faults that happen from now on."""

    def __init__(self):
        self._before, self._first_log = {part: counted(part) for part in _SIGNS}, len(_logs)

    def faults(self, expected=()):
        """A line for each, except in the `expected` parts. The logs that it reads are no longer watched."""
        lines = [line for log in _logs[self._first_log :] for line in _text(log).splitlines()]
        del _logs[self._first_log :]
        found = []
        for part in _SIGNS.keys() - set(expected):
            if more := counted(part) - self._before[part]:
                found.append(f"{part}: {more:.0f} counted in this process")
            found += [f"{part}: {line}" for line in lines if _SIGNS[part].search(line)]
        return found


def _text(log):
    if isinstance(log, Path):
        return log.read_text(errors="replace") if log.is_file() else ""  # it may be a terminal
    return log
