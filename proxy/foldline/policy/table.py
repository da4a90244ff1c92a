"""What every table of a policy has in common: strict values, known keys, and complaints a person can act on.

No complaint repeats a value, which may be a secret pasted in the wrong place.
"""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any, Self, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

_NEAR = 0.6  # as difflib has it
_IN_TOML_TERMS = {
    "missing": "is required",
    "tuple_type": "should be a list: [...] for values, [[...]] for tables",
    "model_type": "should be a table",
    "dict_type": "should be a table",
    "bool_type": "should be true or false, without quotes",
    "int_type": "should be a whole number, without quotes",
    "float_type": "should be a number, without quotes",
    "string_type": "should be text in quotes",
}


class BadKeyError(ValueError):
    """A table's complaint about one of its keys."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


class Table(BaseModel):
    """Base of every table in a policy file. It is immutable, takes keys in any case, and refuses unknown ones."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        """Its keys and those of the tables within."""
        for name, field in cls.model_fields.items():
            yield name
            if isinstance(inner := field.annotation, type) and not get_origin(inner) and issubclass(inner, Table):
                yield from (f"{name}.{key}" for key in inner.dotted_keys())

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        known: dict[str, object] = {}
        for key, value in data.items():
            if key.lower() not in cls.model_fields:
                hint = " (put a name that has dots in quotes)" if key[:1].isdigit() else ""
                raise BadKeyError(key, unknown("key", key, cls.dotted_keys()) + hint)
            if key.lower() in known:
                raise BadKeyError(key, "is set twice")
            known[key.lower()] = value
        return known

    def under(self, other: "Table") -> Self:
        """This table overridden by what `other` sets.

        Inner tables merge and lists add up, so no inherited entry is lost.
        """
        changes: dict[str, Any] = {}
        for name in other.model_fields_set & type(self).model_fields.keys():
            old, new = getattr(self, name), getattr(other, name)
            if isinstance(old, Table):
                new = old.under(new)
            elif isinstance(old, tuple) and isinstance(new, tuple):
                new = tuple(dict.fromkeys(old + new))
            changes[name] = new
        return self.model_copy(update=changes)


def flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each value under its dotted key."""
    for key, value in table.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def one_line(text: str) -> str:
    """With line breaks and a terminal's control codes spelt out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def unknown(kind: str, word: str, valid: Iterable[str]) -> str:
    """Names a valid word near `word`, if any is. A dotted key is also found by its last part, for a misplaced one."""
    typed = word[:100].lower()

    def likeness(key: str) -> tuple[float, int]:
        return max(SequenceMatcher(None, typed, part).ratio() for part in (key, key.rpartition(".")[2])), -len(key)

    nearest = max(valid, key=likeness)
    return f"unknown {kind}" + f"; the nearest valid {kind} is {nearest}" * (likeness(nearest)[0] >= _NEAR)


def complaint(error: ValidationError) -> str:
    """The first problem, as `key: cause`."""
    problem = error.errors()[0]
    place = [part for part in problem["loc"] if part != "[key]"]
    if isinstance(raised := problem.get("ctx", {}).get("error"), BadKeyError):
        place.append(raised.key)
    cause = _cause(problem)
    return f"{''.join(map(_step, place)).removeprefix('.')}: {cause}" if place else cause


def _step(part: str | int) -> str:
    if isinstance(part, int):
        return f"[{part}]"
    return f".{part}" if re.fullmatch(r"[\w-]{1,100}", part) else f".{part[:100]!r}"


def _cause(problem: ErrorDetails) -> str:
    return _IN_TOML_TERMS.get(problem["type"]) or re.sub(r"^(Value error,|Input|String) ", "", problem["msg"])
