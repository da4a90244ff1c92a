"""Logs on standard error: readable on a terminal, JSON otherwise. They hold counts and reasons, never content."""

import logging
import random
import sys
import traceback
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import structlog
from structlog.typing import EventDict

from foldline.codec import jsonio

_request_id: ContextVar[str] = ContextVar("request_id", default="")


def begin_request() -> str:
    """Gives an id to the request that this task serves. Every line that it logs from now on carries it."""
    _request_id.set(request_id := random.randbytes(8).hex())
    return request_id


def configure(level: str = "info", stream: TextIO | None = None) -> None:
    writer = _Writer(stream or sys.stderr)
    terminal = writer.stream.isatty()
    structlog.configure(
        processors=[
            _with_request_id,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S" if terminal else "iso", utc=not terminal),
            *([_escaped, structlog.dev.ConsoleRenderer(sort_keys=False)] if terminal else [_json]),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: writer,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING, force=True)


def describe(error: BaseException) -> str:
    """What was raised and where. Its message is left out, as it may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    return " < ".join(
        [type(error).__name__, *(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[::-1])]
    )


@dataclass(frozen=True)
class _Writer:
    """Writes whole lines to a stream."""

    stream: TextIO

    def msg(self, line: str) -> None:
        with suppress(OSError, ValueError):  # a full disk or a closed pipe must not cost a request
            self.stream.write(line + "\n")
            self.stream.flush()

    debug = info = warning = error = msg


class _LibraryHandler(logging.Handler):
    """A library's arguments and exceptions may quote a header, so only its fixed words are logged."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        words = str(record.msg).partition("\n")[0][:120]
        structlog.get_logger().warning("library", logger=record.name, said=words, error=error and describe(error))


def _with_request_id(_logger: Any, _method: str, event: EventDict) -> EventDict:
    if request_id := _request_id.get():
        event["request_id"] = request_id
    return event


def _json(_logger: Any, _method: str, event: EventDict) -> str:
    return jsonio.dumps(event).decode()


def _escaped(_logger: Any, _method: str, event: EventDict) -> EventDict:
    return {
        name: ascii(value) if isinstance(value, str) and not value.isprintable() else value
        for name, value in event.items()
    }
