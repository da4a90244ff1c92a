"""Where a history may be cut, and what a cut obliges.

A step is one model output with all its results. Invariants: no cut parts reasoning from what it led to, a call from
its result, or an approval from the call that it allowed. An async call may be cut from its result, and is carried.
"""

from collections.abc import Sequence

from foldline.formats.items import Item, Kind

_MAY_BE_WRITTEN = (Kind.OTHER, Kind.COMPACTION)


def last_output(items: Sequence[Item]) -> int:
    """The position just past the last item that the model wrote."""
    at = len(items)
    while at and items[at - 1].kind is Kind.REFERENCE:  # at the very end, it stands for input
        at -= 1
    while at and (not items[at - 1].from_model or items[at - 1].kind is Kind.REASONING):
        at -= 1
    return at


def settled(items: Sequence[Item]) -> int:
    """The position where the last step ends. What follows is input that the model has yet to answer."""
    start = last_output(items)
    return max([at + 1 for at in range(start, len(items)) if items[at].kind is Kind.RESULT], default=start)


def output_starts(items: Sequence[Item], start: int = 0) -> list[int]:
    """The position of each model output from `start` on."""
    return [at for at in range(start, len(items)) if items[at].from_model and not (at and items[at - 1].from_model)]


def cuts(items: Sequence[Item], start: int = 0) -> list[int]:
    """Each position past `start` where the history may be cut. `start` is such a position itself."""
    end = last_output(items)
    while end < len(items) and items[end].kind is Kind.RESULT:
        end += 1
    reach = _reach(items, start)
    found, tied_until, reasoned = [], 0, False
    for at in range(start + 1, end + 1):
        before = items[at - 1]
        tied_until = max(tied_until, reach.get(at - 1, 0))
        reasoned = before.kind is Kind.REASONING or (reasoned and before.from_model)
        if tied_until < at and not _clings(before, items[at] if at < len(items) else None, reasoned):
            found.append(at)
    return found


def _clings(before: Item, after: Item | None, reasoned: bool) -> bool:
    if before.kind is Kind.REASONING or (after and after.kind is Kind.RESULT):
        return True
    if not (after and before.from_model):
        return False
    if before.kind is after.kind is Kind.ASSISTANT:
        return reasoned
    return after.from_model or (after.kind is Kind.OTHER and bool(after.id))


def _reach(items: Sequence[Item], start: int) -> dict[int, int]:
    """For each call, the index of the last item that needs it; past the end while more is due."""
    reach: dict[int, int] = {}
    opened: dict[str, int] = {}
    newest = last_output(items)
    while newest > start and items[newest - 1].from_model:
        newest -= 1
    for at in range(start, len(items)):
        item = items[at]
        if item.is_async or not (item.call_id or item.kind in (Kind.CALL, Kind.RESULT)):
            continue
        key = item.call_id or item.tool_type
        is_hosted_call = item.kind is Kind.HOSTED and item.expects_more
        if item.kind is Kind.CALL or is_hosted_call or (item.kind is Kind.OTHER and key not in opened):
            opened[key] = at
            due = item.expects_more or (item.kind is Kind.CALL and at >= newest)
            reach[at] = len(items) if due else at
        elif (call := _opener(item, key, opened, items)) is not None:
            reach[call] = len(items) if item.expects_more and at >= newest else at
    return reach


def _opener(item: Item, key: str, opened: dict[str, int], items: Sequence[Item]) -> int | None:
    if key in opened or item.call_id:
        return opened.get(key)
    return next((at for at in reversed(opened.values()) if item.tool_type == items[at].tool_type), None)


def open_async_calls(items: Sequence[Item]) -> list[Item]:
    """The async calls in `items` whose results are still to come, ready to stand alone."""
    waiting: dict[str, Item] = {}
    for item in items:
        if item.is_async:
            waiting[item.call_id] = item
        elif waiting and item.kind is Kind.RESULT:
            waiting.pop(item.call_id, None)
    return detached(list(waiting.values()))


def detached(items: Sequence[Item]) -> list[Item]:
    """`items` without reasoning, and without anything by which the upstream would ask for it."""
    return [item.detached() for item in items if item.kind is not Kind.REASONING]


def without_dangling_reasoning(items: Sequence[Item]) -> list[Item]:
    kept: list[Item] = []
    for item in reversed(items):
        if item.kind is not Kind.REASONING or (kept and (kept[-1].from_model or kept[-1].kind in _MAY_BE_WRITTEN)):
            kept.append(item)
    return kept[::-1]


def can_detach(items: Sequence[Item]) -> bool:
    return all(item.can_detach for item in items if item.from_model and item.kind is not Kind.REASONING)


def orphaned(items: Sequence[Item], cut: int) -> int:
    """How far past `cut` calls may belong to reasoning before it: some clients echo a batch as call, result, call."""
    before = cut
    while before and items[before - 1].kind in (Kind.CALL, Kind.RESULT, Kind.ASSISTANT):
        before -= 1
    if not before or items[before - 1].kind is not Kind.REASONING or items[cut - 1].kind is not Kind.RESULT:
        return cut
    end = cut
    while end + 1 < len(items) and _is_pair(items[end], items[end + 1]):
        end += 2
    return end


def _is_pair(call: Item, result: Item) -> bool:
    return call.kind is Kind.CALL and bool(call.id) and call.can_detach and result.kind is Kind.RESULT


def pairs(items: Sequence[Item]) -> list[tuple[Item, Item]]:
    """The calls in `items` that can stand alone with their results."""
    results = {item.call_id: item for item in items if item.kind is Kind.RESULT and item.call_id}
    calls = [item for item in items if item.kind is Kind.CALL and item.call_id in results and item.stands_alone]
    return [(call.detached(), results[call.call_id]) for call in calls]
