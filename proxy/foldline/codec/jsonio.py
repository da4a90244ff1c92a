"""JSON that keeps the original.

The standard library reads what clients send, because it takes lone surrogates and huge integers and tells where
each value ends. Whatever is forwarded is forwarded as the bytes received, so no value is altered on the way.

orjson writes, but is never given much at once: it reserves many times a string's length, and crashes the process if
it can't have that. Everything else here raises MemoryError.
"""

import hashlib
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NoReturn

import orjson

from foldline.errors import ApiError

Json = dict[str, Any]

MAX_BODY_BYTES, MAX_DEPTH, MAX_VALUES = 512 << 20, 256, 6_000_000

_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_INT = 4_000  # Python refuses to convert much more
_AT_ONCE = 1 << 18  # about the most bytes that orjson is given in one call
_VALUE_BYTES = 8
_ORJSON_DEPTH = 254  # it refuses to open an array or object inside this many others


def _integer(digits: str) -> int | Decimal:
    return int(digits) if len(digits) < _LONGEST_INT else Decimal(digits)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


decoder = json.JSONDecoder(parse_int=_integer, parse_constant=_not_json)


def loads(data: bytes) -> Any:
    return decoder.decode(data.decode())


def load_object(data: bytes) -> Json:
    """The object in `data`, or an empty one: for answers, where anything may come."""
    try:
        return as_object(check_depth(loads(check_values(data)), data))
    except (ValueError, RecursionError, ApiError):
        return {}


def check_values(data: bytes, start: int = 0) -> bytes:
    """Raises ApiError past MAX_VALUES, before any is built: parsed, a tiny value takes thirty times its bytes."""
    if len(data) - start <= MAX_VALUES or most_values(data, start) <= MAX_VALUES:
        return data
    values, in_string, escape = 0, False, b""
    for at in range(start, len(data), _AT_ONCE):
        plain = (escape + data[at : at + _AT_ONCE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if plain.endswith(b"\\") else b""
        pieces = plain.split(b'"')
        values += most_values(b"".join(pieces[in_string::2]))
        in_string ^= len(pieces) % 2 == 0
        if values > MAX_VALUES:
            raise ApiError(413, "too_many_values", f"The body has over {MAX_VALUES:,} JSON values, Foldline's limit.")
    return data


def most_values(data: bytes, start: int = 0, end: int | None = None) -> int:
    """A bound: it also counts the punctuation in strings."""
    return sum(data.count(mark, start, end) for mark in (b",", b"[", b"{"))


def check_depth(value: Any, data: bytes) -> Any:
    """Raises RecursionError past MAX_DEPTH, so that no later walk over `value` runs out of stack."""
    if len(data) <= 2 * MAX_DEPTH:
        return value
    if len(data) <= _AT_ONCE:
        try:
            orjson.dumps(value)  # it refuses deep nesting itself, and is quick
        except TypeError:
            pass
        else:
            return value
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else as_list(each) for each in level)
        if not (level := [part for parts in inner for part in parts if isinstance(part, dict | list)]):
            return value
    raise RecursionError


def dumps(value: object, *, sort: bool = False) -> bytes:
    try:
        if _is_small(value):
            return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort else 0)
        written = io.BytesIO()
        _write(value, written.write, sort)
        return written.getvalue()
    except TypeError:
        return _dumps_unusual(value, sort)


def sha256(value: object, size: int) -> bytes:
    """The digest of `dumps(value, sort=True)`, for a value that was read from `size` bytes. It holds no large copy."""
    try:
        if size <= _AT_ONCE:
            return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).digest()
        hashed = hashlib.sha256()
        _write(value, hashed.update, sort=True)
        return hashed.digest()
    except TypeError:
        return hashlib.sha256(_dumps_unusual(value, sort=True)).digest()


def _dumps_unusual(value: object, sort: bool) -> bytes:
    """For what orjson refuses: a lone surrogate, a huge integer or deep nesting."""
    return json.dumps(value, separators=(",", ":"), sort_keys=sort, default=str).encode()


def _is_small(value: object) -> bool:
    found, room = [value], _AT_ONCE
    for each in found:
        if isinstance(each, str):
            room -= len(each)
        elif isinstance(each, (dict, list, tuple)):
            if (room := room - len(each) * _VALUE_BYTES) < 0:
                return False
            if isinstance(each, dict):
                room -= sum(map(len, each))
            found += each.values() if isinstance(each, dict) else each
    return room >= 0


def _write(value: Any, write: Callable[[bytes], object], sort: bool, depth: int = 0) -> None:
    """Writes in pieces just what orjson would write, and raises TypeError where it would."""
    if isinstance(value, str) and len(value) > _AT_ONCE:
        write(b'"')
        for at in range(0, len(value), _AT_ONCE):
            write(orjson.dumps(value[at : at + _AT_ONCE])[1:-1])
        write(b'"')
    elif not (isinstance(value, (dict, list)) or type(value) is tuple):
        write(orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort else 0))
    elif depth >= _ORJSON_DEPTH:
        raise TypeError("too deep for orjson")
    elif isinstance(value, dict):
        write(b"{")
        for count, key in enumerate(sorted(value) if sort else value):
            if not isinstance(key, str):
                raise TypeError("a key is no string")
            write(b"," if count else b"")
            _write(key, write, sort)
            write(b":")
            _write(value[key], write, sort, depth + 1)
        write(b"}")
    else:
        write(b"[")
        for count, part in enumerate(value):
            write(b"," if count else b"")
            _write(part, write, sort, depth + 1)
        write(b"]")


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int:
    return value if type(value) is int and 0 <= value < 1 << 40 else 0


def printable(text: str) -> str:
    """`text` as any UTF-8 file or database can hold it."""
    return text.encode(errors="replace").decode().replace("\0", "?")


def skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _past(mark: str, text: str, at: int) -> int:
    if not text.startswith(mark, at):
        raise ValueError(f"expected {mark!r} at character {at}")
    return skip_space(text, at + 1)


def elements(text: str, at: int) -> Iterator[tuple[Any, int, int]]:
    """Each value of an array with its span, from just inside its bracket."""
    at, resumed = skip_space(text, at), False
    while not text.startswith("]", at):
        start = _past(",", text, at) if resumed else at
        value, end = decoder.raw_decode(text, start)
        yield value, start, end
        at, resumed = skip_space(text, end), True


def members(text: str) -> Iterator[tuple[str, Any, int, int]]:
    """Each key of the one object in `text`, with its value and the value's span."""
    at, first = _past("{", text, skip_space(text, 0)), True
    while not text.startswith("}", at):
        key, at = decoder.raw_decode(text, at if first else _past(",", text, at))
        if not isinstance(key, str):
            raise ValueError(f"expected a key before character {at}")
        start = _past(":", text, skip_space(text, at))
        value, end = decoder.raw_decode(text, start)
        yield key, value, start, end
        at, first = skip_space(text, end), False
    if skip_space(text, at + 1) != len(text):
        raise ValueError(f"extra data at character {at + 1}")


def encoded_members(data: bytes) -> dict[str, bytes]:
    text = data.decode()
    return {key: text[start:end].encode() for key, _, start, end in members(text)}


def join_object(encoded: Mapping[str, bytes]) -> bytes:
    parts = [part for key, value in encoded.items() for part in (b",", dumps(key), b":", value)]
    return b"".join([b"{", *parts[1:], b"}"])


def join_array(encoded: list[bytes]) -> bytes:
    parts = [b","] * (2 * len(encoded) - 1)
    parts[::2] = encoded
    return b"".join([b"[", *parts, b"]"])  # one copy
