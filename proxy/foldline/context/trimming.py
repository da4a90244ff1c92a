"""Fit steps into a number of tokens without making them invalid. No message of the user's is touched."""

from collections.abc import Sequence

from foldline.context.recall import hint
from foldline.formats import edits, steps
from foldline.formats.items import Item, Kind, total_tokens

_SHORTEST = 70  # tokens: a cut item's marker and a line around it


def cut_to(items: list[Item], room: int, recall: bool) -> list[Item] | None:
    """Cuts results in the middle, and the model's own output only if that isn't enough. None if nothing is."""
    if total_tokens(items) <= room:
        return items
    results = [item for item in items if item.kind is Kind.RESULT and item.can_shorten]
    if (cut := _levelled(items, results, room, recall)) is not None:
        return cut
    if steps.can_detach(items):
        items = steps.detached(items)
    return _levelled(items, [item for item in items if item.can_shorten], room, recall)


def _levelled(items: list[Item], targets: list[Item], room: int, recall: bool) -> list[Item] | None:
    spare = room - total_tokens(items) + total_tokens(targets)
    sizes = [item.tokens for item in targets]
    if sum(min(size, _SHORTEST) for size in sizes) > spare:
        return None
    cap, chosen = edits.fair_share(sizes, spare), set(targets)
    cut = [item.shortened(cap, hint(item, recall)) if item in chosen else item for item in items]
    return cut if total_tokens(cut) <= room else None


def some_pairs(step: Sequence[Item], room: int, recall: bool) -> list[Item]:
    """The last calls of a batch that is too wide to keep, with their results."""
    chosen: list[tuple[Item, Item]] = []
    left = room
    for call, result in reversed(steps.pairs(step)):
        left -= min(call.tokens, 2 * _SHORTEST) + min(result.tokens, 2 * _SHORTEST)
        if left < 0:
            break
        chosen.append((call, result))
    chosen.reverse()
    return cut_to([call for call, _ in chosen] + [result for _, result in chosen], room, recall) or []


def from_cut(items: Sequence[Item], cut: int) -> list[Item]:
    """The items from `cut` on, with no call that leans on reasoning before it."""
    safe = steps.orphaned(items, cut)
    return steps.detached(items[cut:safe]) + list(items[safe:])
