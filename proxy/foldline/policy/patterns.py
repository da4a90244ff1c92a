"""A pattern that a policy gives. It finds what Python's `re` would, by whichever engine is safe and quick."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import core_schema

from foldline.policy.translation import Translation

# RE2 gives up the interpreter's lock at each call, which costs more than `re` takes over a short text.
_SHORT = 1_000
_FEW_WAYS = 4 * _SHORT


@dataclass(unsafe_hash=True)
class Pattern:
    """A Python regular expression in which `^` and `$` match at each line."""

    pattern: str

    def __post_init__(self) -> None:
        if "\b" in self.pattern:
            raise ValueError(r"""holds a backspace, which is what "\b" means in double quotes; use 'single quotes'""")
        try:
            self._python = re.compile(self.pattern, re.MULTILINE)  # so that `^password=.*` sees every line
            self._translation = Translation(self.pattern, re.MULTILINE)
            self._short = _SHORT if self._translation.ways(_SHORT) <= _FEW_WAYS else 0
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        if self._python.match(""):
            raise ValueError("matches empty text, so it would match everywhere")

    def match(self, text: str) -> bool:
        """Whether it matches at the start."""
        return any(self.spans(text, anchored=True))

    def spans(self, text: str, *, anchored: bool = False) -> Iterator[tuple[int, int]]:
        if len(text) > self._short and (spans := self._translation.spans(text, anchored=anchored)) is not None:
            return spans
        found = [self._python.match(text)] if anchored else self._python.finditer(text)
        return (match.span() for match in found if match)

    def sub(self, replacement: str, text: str) -> str:
        """`replacement` is plain text, not a template."""
        if len(text) <= self._short and not self._python.search(text):
            return text
        return replaced(text, self.spans(text), replacement)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        return core_schema.no_info_before_validator_function(
            lambda value: value.pattern if isinstance(value, cls) else value,
            core_schema.no_info_after_validator_function(cls, core_schema.str_schema()),
            serialization=core_schema.plain_serializer_function_ser_schema(lambda value: value.pattern),
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> dict[str, Any]:
        return {"format": "regex", "type": "string"}


def replaced(text: str, spans: Iterable[tuple[int, int]], replacement: str) -> str:
    pieces, done = [], 0
    for start, end in spans:
        pieces += [text[done:start], replacement]
        done = end
    return "".join([*pieces, text[done:]])
