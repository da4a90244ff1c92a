"""Shorten and redact the texts in any JSON value."""

from collections.abc import Callable, Sequence
from typing import Any

from foldline.codec import jsonio, tokens
from foldline.codec.jsonio import Json, as_list, as_object

Rewrite = Callable[[str], str]
Skip = Callable[[Json, str], bool]  # whether to leave a field of an object as it is


def fair_share(sizes: Sequence[int], room: int) -> int:
    """The largest cap under which `sizes` fit in `room`: small ones stay whole, and the large ones are levelled."""
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > room:
            return max(room // (len(sizes) - done), 0)
        room -= size
    return max(sizes, default=0)


def map_strings(value: Any, rewrite: Rewrite, skip: Skip | None = None, *, keys: bool = True) -> Any:
    if isinstance(value, list):
        return [map_strings(part, rewrite, skip, keys=keys) for part in value]
    if not isinstance(value, dict):
        return rewrite(value) if isinstance(value, str) else value
    mapped = {}
    for name, part in value.items():
        if skip and skip(value, name):
            mapped[name] = part
        else:
            mapped[rewrite(name) if keys else name] = map_strings(part, rewrite, skip, keys=keys)
    return mapped


def shortened_value(value: Json, room: int, hint: str, skip: Skip | None = None) -> Any:
    """With its longest texts cut until all fit in `room` tokens."""
    sizes: list[int] = []

    def measure(text: str) -> str:
        sizes.append(tokens.count(text))
        return text

    map_strings(value, measure, skip, keys=False)
    cap = fair_share(sizes, room)
    return map_strings(value, lambda text: tokens.cut_middle(text, cap, hint), skip, keys=False)


def shortened_arguments(arguments: str, room: int, hint: str) -> str:
    """Some upstreams parse a call's arguments, so they stay JSON."""
    if parsed := jsonio.load_object(arguments.encode(errors="replace")):
        cut = jsonio.dumps(shortened_value(parsed, room * 3 // 4, hint)).decode()
        if tokens.count(cut) <= room:
            return cut
    return jsonio.dumps({"cut": tokens.cut_middle(arguments, room * 2 // 3, hint)}).decode()


def redacted_text(text: str, redact: Rewrite) -> str:
    """Escapes hide a secret from its pattern, so text that is JSON is also read as such. It stays JSON."""
    if not (parsed := text[:1] == "{" and jsonio.load_object(text.encode(errors="replace"))):
        return redact(text)
    if (inner := map_strings(parsed, redact)) != parsed:
        text = jsonio.dumps(inner).decode()
    outer = redact(text)
    return outer if jsonio.load_object(outer.encode(errors="replace")) else jsonio.dumps({"redacted": outer}).decode()


def without_logprobs(message: Json) -> Json:
    """They spell the text out again, in pieces too short for a pattern to recognise."""
    for part in as_list(message.get("content")):
        if as_object(part).get("logprobs"):
            part["logprobs"] = []
    return message
