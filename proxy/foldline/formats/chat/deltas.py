"""Put a streamed message together, from deltas in any server's dialect."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from foldline.codec import jsonio, sse
from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.formats.chat.items import REASONING_TEXTS, name_of

STRING = rb'[^"\\]*+(?:\\.[^"\\]*+)*+'  # what lies between the quotes of a JSON string

_ONLY_TEXT = re.compile(rb'"index": ?0, ?"delta": ?\{"content": ?"(%b)"\}' % STRING)
# These arrive in pieces. Any other field is repeated, or comes once.
_IN_PIECES = frozenset({"content", "refusal", "arguments", "input", "text", "summary", "thinking", *REASONING_TEXTS})


def choices_in(chunk: Json) -> list[Json]:
    return list(map(as_object, as_list(chunk.get("choices"))))


def first_choice(chunk: Json) -> Json:
    return next((choice for choice in choices_in(chunk) if not choice.get("index")), {})


class StreamedCalls:
    """The tool calls of one message, as far as they have come."""

    def __init__(self) -> None:
        self.calls: list[Json] = []
        self._by_index: dict[int | None, int] = {}

    def add(self, delta: Json) -> int:
        """Returns the position of the call that `delta` belongs to."""
        index = delta["index"] if isinstance(delta.get("index"), int) else None
        at = self._by_index.get(index)
        if at is None or _starts_another(self.calls[at], delta):
            at = len(self.calls)
            self.calls.append({})
        self._by_index[index] = self._by_index[None] = at
        _add(self.calls[at], {name: value for name, value in delta.items() if name != "index"})
        return at


def _starts_another(call: Json, delta: Json) -> bool:
    """Gemini gives calls no index, or all the same one."""
    if not (name_of(delta) and name_of(call)):
        return False
    if delta.get("id"):
        return bool(delta["id"] != call.get("id"))
    return "index" not in delta and bool(as_object(call.get("function")).get("arguments"))


def assembled(pieces: Iterable[bytes | Json]) -> Json:
    """The first choice's message, from chunks and from runs of frames that were never parsed."""
    message, calls = Json(role="assistant", content=None), StreamedCalls()
    texts: dict[str, list[str]] = {}
    for is_unread, run in groupby(pieces, lambda piece: isinstance(piece, bytes)):
        group: list[Any] = list(run)
        for delta in _deltas_in(b"".join(group)) if is_unread else map(_delta_of, group):
            for name, value in delta.items():
                if name == "tool_calls":
                    for each in as_list(value):
                        calls.add(as_object(each))
                elif name in _IN_PIECES and isinstance(value, str) and not isinstance(message.get(name), list):
                    texts.setdefault(name, []).append(value)
                elif name == "content" and value:  # Mistral's is a list while it thinks
                    _add_entries(message, name, [*_as_parts("".join(texts.pop(name, []))), *_as_parts(value)])
                elif value and name != "role":
                    _add(message, {name: value})
    message |= {name: _paired("".join(parts)) for name, parts in texts.items()}
    return message | {"tool_calls": list(map(_completed, calls.calls))} if calls.calls else message


def _delta_of(chunk: Json) -> Json:
    return as_object(first_choice(chunk).get("delta"))


def _deltas_in(frames: bytes) -> list[Json]:
    """Frames of nothing but text, the usual kind, are read in one go."""
    texts = _ONLY_TEXT.findall(frames)
    if len(texts) == frames.count(b'"delta"') and (delta := jsonio.load_object(b'{"content":"%b"}' % b"".join(texts))):
        return [delta] if texts else []
    return [_delta_of(sse.payload(frame)) for frame in sse.split(frames)]


def _paired(text: str) -> str:
    """The halves of a surrogate pair may come in two deltas."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _completed(call: Json) -> Json:
    if function := as_object(call.get("function")):
        return {"type": "function"} | call | {"function": function | {"arguments": function.get("arguments") or "{}"}}
    return call


def _as_parts(content: object) -> list[Any]:
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else as_list(content)


def _add(whole: Json, delta: Json) -> None:
    for name, value in delta.items():
        held = whole.get(name)
        if isinstance(value, dict):
            whole[name] = as_object(held)
            _add(whole[name], value)
        elif isinstance(value, list):
            _add_entries(whole, name, value)
        elif isinstance(value, str) and (name in _IN_PIECES or (name == "name" and value != held)):
            whole[name] = as_text(held) + value
        elif value is not None and not held:
            whole[name] = value


def _add_entries(whole: Json, name: str, entries: list[Any]) -> None:
    """A block of reasoning or content goes on until its type or index changes, or it is sealed."""
    held = whole[name] = as_list(whole.get(name))
    for entry in entries:
        last, new = as_object(held[-1]) if held else {}, as_object(entry)
        is_same = all(last.get(key) == new.get(key) for key in ("type", "index"))
        if not (new and is_same and _IN_PIECES & last.keys() and not last.get("signature")):
            held.append({} if new else entry)
        if new:
            _add(held[-1], new)
