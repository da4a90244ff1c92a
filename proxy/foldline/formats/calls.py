"""Every format's tool calls and results in one shape: a name, arguments and output text.

All text that leaves this module has passed `redact`. JSON passes twice, as sent and decoded, so that neither a
pattern that spans a key and its value nor an escape lets a secret through.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from foldline.codec import jsonio
from foldline.codec.jsonio import Json

Redact = Callable[[str], str]

FREEFORM = "input"  # the one argument of a call that takes plain text

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\[nrt"\\/]')
_DEEPEST = 30


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call, as the memory and recall read it."""

    name: str
    arguments: Json
    asks_approval: bool = False

    @property
    def text(self) -> str:
        return "\n".join(f"{key[:200]}: {value}" for key, value in leaves(self.arguments))  # a list repeats its key


@dataclass(frozen=True, slots=True)
class Result:
    """A tool's result, as the memory and recall read it."""

    text: str
    exit_code: int | None = None  # this and the next two only where the item's own fields say so
    failed: bool = False
    approved: bool | None = None


def arguments_of(given: object, redact: Redact, *, freeform: bool = False) -> Json:
    """A call's arguments as an object, from JSON text, a value or plain text."""
    text = redact(given if isinstance(given, str) else jsonio.dumps(given).decode())
    arguments = decoded(text, redact)
    return arguments if isinstance(arguments, dict) else {FREEFORM: text if freeform else redact(unescaped(text))}


def decoded(text: str, redact: Redact) -> Any:
    """The object or array that `text` spells, or None."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return _redacted(jsonio.loads(text.encode(errors="replace")), redact, _DEEPEST)
    except (ValueError, RecursionError):
        return None


def unescaped(text: str) -> str:
    """`text` with JSON's escapes read, whether or not it is whole JSON."""
    return _ESCAPES.sub(lambda match: jsonio.loads(f'"{match[0]}"'.encode()), text)


def leaves(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Each scalar in a decoded value, with the nearest key above it."""
    if isinstance(value, dict):
        for name, part in value.items():
            yield from leaves(part, name)
    elif isinstance(value, list):
        for part in value:
            yield from leaves(part, key)
    elif value is not None:
        yield key, value


def _redacted(value: object, redact: Redact, depth: int) -> object:
    if isinstance(value, str):
        return redact(value)
    if not depth and isinstance(value, dict | list):
        return redact(unescaped(jsonio.dumps(value).decode()))
    if isinstance(value, dict):
        return {redact(key): _redacted(part, redact, depth - 1) for key, part in value.items()}
    if isinstance(value, list):
        return [_redacted(part, redact, depth - 1) for part in value]
    return value
