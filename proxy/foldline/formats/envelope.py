"""A request's envelope: every field but its history.

Fields keep the bytes that the client sent, and a rewritten body is joined from those bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from foldline.codec import jsonio, tokens
from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.formats.items import Item, encode_items, raw_bytes
from foldline.formats.join_cache import JoinCache

Changes = Mapping[str, bytes | None]  # encoded fields; None removes one

_REQUEST_OVERHEAD, _TOOLS_OVERHEAD = 7, 16
_field_sizes: dict[int, int] = {}  # instructions and tools repeat at each step


@dataclass(frozen=True)
class Envelope(ABC):
    """The base of each format's envelope. Steps that repeat its bytes share one, so it keeps what it works out."""

    encoded: dict[str, bytes]
    values: Json
    history_at: int  # byte offset just inside the history's bracket; 0 if it is no array

    history_key: ClassVar[str]
    read_fields: ClassVar[tuple[str, ...]]  # those besides `tools` that the model reads
    context_fields: ClassVar[tuple[str, ...]]  # those that a checkpoint keeps, for `export`

    @property
    @abstractmethod
    def end_user(self) -> bytes:
        """Whom the client says that it acts for. Stored tenants depend on this."""

    @property
    @abstractmethod
    def output_cap(self) -> int:
        """0 where the client set none."""

    @abstractmethod
    def with_rules(self, text: str, preamble: list[Item]) -> tuple[list[Item], Changes]:
        """The preamble and the changes that put `text` after the client's own instructions."""

    @cached_property
    def model(self) -> str:
        return as_text(self.values.get("model"))[:200]

    @property
    def streams(self) -> bool:
        return self.values.get("stream") is True

    @property
    def is_delta(self) -> bool:
        """The upstream holds the history that this request continues."""
        return False

    @property
    def scales_images(self) -> bool:
        """Whether its model reads a large image at less than `Item.tokens` says."""
        return False

    @property
    def takes_hidden_tool(self) -> bool:
        """Whether a call to one more tool could be kept from the client."""
        return True

    @cached_property
    def tools(self) -> list[Json]:
        return list(map(as_object, as_list(self.values.get("tools"))))

    @cached_property
    def tool_names(self) -> list[str]:
        return [as_text(tool.get("name")) for tool in self.tools]

    @property
    def tool_secrets(self) -> list[tuple[str, str]]:
        """The credentials in its tools, each with its name."""
        return []

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(len(name) + len(value) + 4 for name, value in self.encoded.items())

    @property
    def tokens(self) -> int:
        size = _REQUEST_OVERHEAD + sum(map(self._field_tokens, self.read_fields))
        return size + (_TOOLS_OVERHEAD + self._field_tokens("tools") if self.values.get("tools") else 0)

    @property
    def uncounted_bytes(self) -> int:
        """How much `tokens` has yet to count."""
        names = [name for name in (*self.read_fields, "tools") if self.values.get(name)]
        return sum(len(self.encoded[name]) for name in names if self._field_key(name) not in _field_sizes)

    def inline_history(self) -> list[Item]:
        """The items of a history that is no array."""
        return []

    def body(self, items: Sequence[Item], changes: Changes, cache: JoinCache | None = None) -> bytes:
        fields = {name: value for name, value in {**self.encoded, **changes}.items() if value is not None}
        before, after = jsonio.join_object(fields | {self.history_key: b"[\0]"}).split(b"\0")  # JSON has no raw NUL
        parts = self._elements(items, cache or JoinCache()) or [b""]
        parts[0] = before + parts[0]
        parts[-1] += after
        return b",".join(parts)  # the one copy of the history

    def with_tool(self, tool: bytes) -> Changes:
        tools = self.encoded["tools"][:-1] + b"," if as_list(self.values.get("tools")) else b"["
        return {"tools": tools + tool + b"]"}

    def with_usage(self) -> Changes:
        """Asks the upstream to report usage, where it otherwise wouldn't."""
        return {}

    def own_tools_only(self) -> Changes:
        """Keeps the model to the client's tools, where that can be done without changing the list of tools."""
        return {}

    def without_forgetting(self, is_locked: Callable[[str], bool]) -> Changes:
        """Takes away the client's own ways to drop history, as far as policy locks them."""
        return {}

    def own_call_headers(self, seen: Mapping[str, str], model: str) -> Mapping[str, str]:
        """The headers to set on a call of Foldline's to `model`. An empty value removes one."""
        return {}

    def headers_for(self, items: Sequence[Item], changes: Changes, seen: Mapping[str, str]) -> Mapping[str, str]:
        """The headers without which the upstream would refuse these items or changes."""
        return {}

    def turn_context(self, preamble: Sequence[Item]) -> Json:
        """The model, instructions and tools, without any credential."""
        kept = {name: self.values[name] for name in self.context_fields if name in self.values}
        return kept | {"preamble": jsonio.loads(encode_items(item.without_tool_secrets() for item in preamble))}

    def _elements(self, items: Sequence[Item], cache: JoinCache) -> list[bytes]:
        """`items` as the elements of the history's array."""
        return raw_bytes(items)

    def _without(self, name: str, key: str) -> dict[str, bytes | None]:
        """Takes one key out of the object in a field."""
        if key not in (given := as_object(self.values.get(name))):
            return {}
        rest = {other: value for other, value in given.items() if other != key}
        return {name: jsonio.dumps(rest) if rest else None}

    def _field_tokens(self, name: str) -> int:
        if not self.values.get(name):
            return 0
        if (size := _field_sizes.get(key := self._field_key(name))) is None:
            if len(_field_sizes) > 4096:
                _field_sizes.clear()
            size = _field_sizes[key] = tokens.count(self._field_text(name))
        return size

    def _field_key(self, name: str) -> int:
        return hash((self.history_key, self.encoded[name]))

    def _field_text(self, name: str) -> str:
        """What the model reads of a field."""
        return as_text(self.values[name]) or jsonio.dumps(self.values[name]).decode()
