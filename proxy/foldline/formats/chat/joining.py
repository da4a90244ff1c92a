"""Make items into messages again, in an order that the strictest chat templates take.

Those want the user first, and then roles in turn. The client's own order already suits its server, so only messages
that Foldline has put side by side are joined. That happens as a request is written, the same way each time, so the
store keeps them apart and the upstream's cache sees a steady prefix.
"""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile, zip_longest
from operator import attrgetter

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_list, as_text
from foldline.formats.chat import attached
from foldline.formats.chat.items import BETWEEN_TEXTS, REASONING_FIELD, PlacedItem, message
from foldline.formats.items import Item, Kind, by_source
from foldline.formats.join_cache import JoinCache

# The model must see where a checkpoint, which is data, ends and the user's next message begins.
BETWEEN_MESSAGES = "\n\n[Next message]\n\n"
_OPENING = "[Earlier messages were left out.]"


def arranged(replacement: list[Item], unanswered: Sequence[Item]) -> list[Item]:
    items = [item.detached() for item in replacement]
    at, first = next(
        ((at, item) for at, item in enumerate([*items, *unanswered]) if item.kind is not Kind.INSTRUCTION), (0, None)
    )
    if first and first.from_model:
        items.insert(at, message(_OPENING))
    return [_placed(item) if _meets_its_like(item, after) else item for item, after in zip_longest(items, items[1:])]


def restored(stored: list[Item], history: Sequence[Item]) -> list[Item]:
    """The store doesn't say which messages were placed, but their order does."""
    return [
        _placed(item) if item.kind is Kind.USER or _meets_its_like(item, after) else item
        for item, after in zip_longest(stored, stored[1:])
    ]


def _meets_its_like(item: Item, after: Item | None) -> bool:
    if item.kind is Kind.USER:
        return not after or after.kind is Kind.USER
    return item.kind is Kind.ASSISTANT and bool(after and after.from_model and not _are_kin(item, after))


def _are_kin(item: Item, after: Item) -> bool:
    return item.source is not None and item.source is after.source


def _placed(item: Item) -> Item:
    if isinstance(item, PlacedItem):
        return item
    placed = PlacedItem(item.raw)
    placed.fingerprint, placed.is_redacted = item.fingerprint, item.is_redacted
    return placed


def as_messages(items: Sequence[Item], cache: JoinCache, *, wants_reasoning: bool) -> list[bytes]:
    """With `wants_reasoning`, the model is known to refuse an answer that lacks the field, even an empty one."""
    preamble = [item.raw for item in takewhile(attrgetter("leads"), items)]  # it may change at each step
    rest = list(items[len(preamble) :])
    placed = max([at for at, item in enumerate(rest, 1) if type(item) is PlacedItem], default=0)
    adds_field = placed and (wants_reasoning or any(map(attrgetter("has_reasoning_field"), reversed(rest))))
    return preamble + cache.joined(rest, _with_reasoning_field if adds_field else _messages, keep_together=placed)


def _messages(items: Sequence[Item], *, adds_field: bool = False) -> list[bytes]:
    messages: list[bytes] = []
    joined: dict[int, list[bytes]] = {}
    answers: list[int] = []
    before, last_placed = None, 0
    for run, raw in by_source(attached.moved_out(items, adds_reasoning_field=adds_field)):
        item = run[0]
        is_placed = type(item) is PlacedItem
        # A call that isn't in a whole message of the client's is a part of the answer before it.
        is_loose = item.kind is Kind.CALL and not (item.source and raw is item.source.raw)
        if before and (is_placed or is_loose or type(before) is PlacedItem) and _share_role(before, item):
            joined.setdefault(len(messages) - 1, [messages[-1]]).append(raw)
        else:
            if item.kind is Kind.ASSISTANT and not item.source:
                answers.append(len(messages))
            messages.append(raw)
        if is_placed:
            last_placed = len(messages)
        before = run[-1]
    for at, pieces in joined.items():
        messages[at] = _joined(pieces)
    for at in answers if adds_field else ():
        if at < last_placed and REASONING_FIELD not in messages[at]:
            messages[at] = b'%b,%b:""}' % (messages[at][:-1], REASONING_FIELD)
    return messages


_with_reasoning_field = partial(_messages, adds_field=True)


def _share_role(one: Item, other: Item) -> bool:
    return (one.from_model and other.from_model) or one.kind is other.kind is Kind.USER


def _joined(pieces: list[bytes]) -> bytes:
    """Of any field but the content and the calls, the first value counts."""
    parts: list[Json] = [jsonio.loads(piece) for piece in pieces]
    whole: Json = {}
    for part in parts:
        whole |= {name: value for name, value in part.items() if name not in whole or (value and not whole[name])}
    contents = [part["content"] for part in parts if part.get("content")]
    if whole["role"] == "user" and len({as_text(part.get("name")) for part in parts}) > 1:
        del whole["name"]  # it would put one person's words in another's mouth
        contents = [_signed(part) for part in parts if part.get("content")]
    if contents:
        whole["content"] = joined_content(contents, BETWEEN_MESSAGES if whole["role"] == "user" else BETWEEN_TEXTS)
    if calls := [call for part in parts for call in as_list(part.get("tool_calls"))]:
        whole["tool_calls"] = calls
    return jsonio.dumps(whole)


def _signed(fields: Json) -> object:
    name = as_text(fields.get("name"))
    return joined_content([f"{name}:", fields["content"]]) if name else fields["content"]


def joined_content(contents: Sequence[object], between: str = BETWEEN_TEXTS) -> object:
    """Text stays a string, because some servers take no list of parts."""
    if all(isinstance(content, str) for content in contents):
        return between.join(map(as_text, contents))
    joint = [{"type": "text", "text": between}] if between.strip() else []  # Claude refuses a blank part
    lists = (content if isinstance(content, list) else [{"type": "text", "text": content}] for content in contents)
    return [part for parts in lists for part in (*joint, *parts)][len(joint) :]
