"""Divide steps that no one request can hold among several."""

from itertools import pairwise

from foldline.context import trimming
from foldline.formats import edits, steps
from foldline.formats.items import Item, Kind, total_tokens

_STUB = 30  # tokens: a tool's output, cut to the marker that says so
_PACKING = 0.9  # whole steps never fill a piece exactly


def divided(items: list[Item], first_room: int, room: int, most: int) -> tuple[list[list[Item]], int]:
    """At most `most` runs of whole steps, in order, and the number of oldest steps that none of them holds.

    Tool outputs give way before any step does, so the dialogue and the calls stay whole for as long as they can.
    """
    if total_tokens(items) <= first_room:
        return [items], 0
    bounds = sorted({0, *steps.cuts(items), len(items)})
    outputs = [item.tokens for item in items if _is_output(item)]
    spare = first_room + room * (most - 1) - total_tokens(items) + sum(outputs)
    cap = min(edits.fair_share(outputs, int(spare * _PACKING)), room // 2)
    while len(starts := _starts(items, bounds, first_room, room, cap)) > most and cap > _STUB:
        cap = int(cap * _PACKING)
    cap, start = max(cap, _STUB), 0
    while len(starts := _starts(items, bounds, first_room, room, cap)) > most:
        start = starts[-most]
        bounds = bounds[bounds.index(start) :]
    cut = items[:start] + [item.shortened(cap) if _is_output(item) else item for item in items[start:]]
    pieces = [_standing_alone(cut[:end], begin) for begin, end in pairwise([*starts, len(items)])]
    return pieces, len(steps.output_starts(items[:start]))


def _is_output(item: Item) -> bool:
    return item.kind is Kind.RESULT and item.can_shorten


def _starts(items: list[Item], bounds: list[int], first_room: int, room: int, cap: int) -> list[int]:
    """Where each piece starts, if each is filled in turn."""
    starts, left = bounds[:1], first_room
    for begin, end in pairwise(bounds):
        size = sum(min(item.tokens, max(cap, _STUB)) if _is_output(item) else item.tokens for item in items[begin:end])
        if size > left and begin > starts[-1]:
            starts.append(begin)
            left = room
        left -= size
    return starts


def _standing_alone(items: list[Item], start: int) -> list[Item]:
    return [*steps.open_async_calls(items[:start]), *trimming.from_cut(items, start)]
