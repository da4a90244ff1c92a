"""Sort the messages among folded items: the user's own words, injected context, and earlier summaries.

Each part of a message is judged alone, because harnesses put their context and the user's words in one message.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from foldline.codec.jsonio import Json
from foldline.context import clients
from foldline.context.recall import handle
from foldline.formats import edits
from foldline.formats.items import Item, Kind, part_text, with_text
from foldline.policy.values import Pattern

CHECKPOINT_PREFIX = "[Foldline checkpoint]"

_TYPED, _SUMMARY = "typed", "summary"
_SHORTEST_CUT = 150  # tokens: less than this says too little of a message to be worth keeping
_MOST_BLOCKS = 8
_LONGEST_PIN = 2_000


@dataclass(slots=True)
class SortedMessages:
    """The messages of a history, by who really wrote them."""

    typed: list[Item] = field(default_factory=list)
    injected: dict[Hashable, Item] = field(default_factory=dict)  # the latest of each kind, in order
    summaries: list[str] = field(default_factory=list)


def sort_messages(items: Sequence[Item], patterns: Sequence[Pattern]) -> SortedMessages:
    messages = SortedMessages()
    passing: set[Hashable] = set()
    opening = True
    for item in items:
        opening &= not item.from_model
        for kind, piece in _pieces(item, patterns):
            if kind == _SUMMARY:
                messages.summaries.append(piece.text)
            elif kind == _TYPED:
                messages.typed.append(piece)
                for stale in passing:
                    messages.injected.pop(stale, None)
                passing.clear()
            elif isinstance(kind, re.Match):
                # What a harness says ahead of the first answer is how it gives project instructions.
                key = piece.fingerprint if opening else kind[1]
                if not opening:
                    passing.add(key)
                _put_last(messages.injected, key, piece)
            else:
                _put_last(messages.injected, kind, piece)
    return messages


def _put_last(injected: dict[Hashable, Item], key: Hashable, item: Item) -> None:
    injected.pop(key, None)
    injected[key] = item


def _pieces(item: Item, patterns: Sequence[Pattern]) -> list[tuple[Hashable, Item]]:
    if item.kind not in (Kind.USER, Kind.INSTRUCTION):
        return []
    groups: dict[Hashable, list[Json]] = {}
    for part in item.parts():
        for kind, piece in _judge_user(part, patterns) if item.kind is Kind.USER else _judge_instruction(item, part):
            groups.setdefault(kind, []).append(piece)
    if len(groups) == 1:
        return [(kind, item) for kind in groups]
    return [(kind, item.with_parts(parts)) for kind, parts in groups.items()]


def _judge_instruction(item: Item, part: Json) -> Iterator[tuple[Hashable, Json]]:
    tag = clients.TAG.match(part_text(part).lstrip())
    yield (Kind.INSTRUCTION, tag[0] if tag else item.fingerprint), part


def _judge_user(part: Json, patterns: Sequence[Pattern]) -> Iterator[tuple[Hashable, Json]]:
    """Injected context ends at its closing tag, and what follows in the same part is judged afresh."""
    text = part_text(part).lstrip()
    for _ in range(_MOST_BLOCKS):
        kind, closing = _kind_of(text, patterns)
        block, _, rest = text.rpartition(closing) if closing else ("", "", "")
        if not (block and rest.strip()):
            break
        yield kind, with_text(part, block + closing)
        part = with_text(part, text := rest.strip())
    yield _kind_of(text, patterns)[0], part


def _kind_of(text: str, patterns: Sequence[Pattern]) -> tuple[Hashable, str]:
    """And the tag that closes it, if any."""
    if text.startswith(CHECKPOINT_PREFIX) or clients.CLIENT_SUMMARY.match(text):
        return _SUMMARY, ""
    if standing := clients.STANDING.match(text):
        return (Kind.USER, standing[0]), clients.closing_tag(text)
    if pattern := next((pattern for pattern in patterns if pattern.match(text)), None):
        return pattern, ""
    passing = clients.PASSING.match(text)
    return (passing, clients.closing_tag(text)) if passing else (_TYPED, "")


def is_typed(item: Item, patterns: Sequence[Pattern]) -> bool:
    return any(kind == _TYPED for kind, _ in _pieces(item, patterns))


def without_superseded(items: Sequence[Item], newer: Sequence[Item]) -> list[Item]:
    """`items` less the injected context of which `newer` has its own."""
    kinds, kept = sort_messages(newer, ()).injected, []
    for item in items:
        pieces = _pieces(item, ())
        left = [piece for kind, piece in pieces if kind not in kinds]
        kept += [item] if len(left) == len(pieces) else left
    return kept


def is_checkpoint(item: Item) -> bool:
    return item.kind is Kind.USER and item.text.startswith(CHECKPOINT_PREFIX)


def recall_hint(item: Item, recall: bool) -> str:
    return f'; read them with foldline_recall("{handle(item)}")' if recall else ""


def within(messages: Sequence[Item], budget: int, recall: bool) -> list[Item]:
    """`messages` in order, within `budget`. Short ones are rules and decisions, so long ones give way first."""
    if sum(item.tokens for item in messages) <= budget:
        return list(messages)
    # The latest is usually the task in hand.
    distinct = list({item.fingerprint: item for item in reversed(messages)}.values())[::-1]
    *earlier, latest = distinct
    floor = sum(min(item.tokens, _SHORTEST_CUT) for item in earlier)
    latest_size = min(latest.tokens, max(budget // 3, min(budget - floor, budget * 2 // 3 if earlier else budget)))
    earlier = _fitting(earlier, budget - latest_size)
    cap = edits.fair_share([item.tokens for item in earlier], budget - latest_size)
    kept = [item.shortened(cap, recall_hint(item, recall)) for item in earlier]
    left = budget - sum(item.tokens for item in kept)
    if left >= min(latest.tokens, _SHORTEST_CUT // 3):
        kept.append(latest.shortened(left, recall_hint(latest, recall)))
    return kept


def _fitting(messages: list[Item], budget: int) -> list[Item]:
    """Those that fit once cut to the shortest: the first, then the short, then the recent."""
    sizes = [min(item.tokens, _SHORTEST_CUT) for item in messages]
    chosen = []
    for at in sorted(range(len(messages)), key=lambda at: (at > 0, sizes[at] // 25, -at)):
        if sizes[at] <= budget:
            budget -= sizes[at]
            chosen.append(at)
    return [messages[at] for at in sorted(chosen)]


def pinned_lines(items: Sequence[Item], pins: Sequence[Pattern], redact: edits.Rewrite) -> list[str]:
    if not pins:
        return []
    lines: list[str] = []
    for item in items:
        text = item.redacted(redact).text
        spans = {span for pin in pins for span in _pinned_spans(text, pin)}
        lines += [text[start:end].strip() for start, end in sorted(spans)]
    return lines


def _pinned_spans(text: str, pin: Pattern) -> Iterator[tuple[int, int]]:
    """A match inside the last span adds none, or a long line would be copied once for each match in it."""
    covered = 0
    for match in pin.finditer(text):
        if match.end() > max(match.start(), covered):
            start, covered = _lines_around(text, *match.span())
            yield start, covered


def _lines_around(text: str, start: int, end: int) -> tuple[int, int]:
    lowest, highest = max(start - _LONGEST_PIN // 2, 0), end + _LONGEST_PIN // 2
    line_end = text.find("\n", end - 1, highest)
    return text.rfind("\n", lowest, start) + 1 or lowest, line_end if line_end >= 0 else highest
