"""Send a producer's call without overflowing."""

import asyncio

from foldline.compaction.producers.base import OwnCall, ProducerInput
from foldline.context import sizes, trimming
from foldline.context.budgets import FULL
from foldline.errors import NoRoomError, ProducerError
from foldline.formats import steps
from foldline.formats.items import Item, Kind, total_tokens
from foldline.formats.outcome import Outcome

_SHRINK = 0.6
_MOST_SHRINKS = 10


async def ask_fitting(given: ProducerInput, call: OwnCall, *, shrinks: bool = True) -> tuple[Outcome, int]:
    """Sends as much as fits, and less after each overflow. Also returns how many of the oldest steps were left out.

    Without `shrinks`, an overflow in tokens is returned, for the caller to divide the steps.
    """
    room, size_limit = int(given.limit * FULL) - total_tokens(call.close(given.kept)), given.size_limit
    for _ in range(_MOST_SHRINKS):
        items, unseen = await asyncio.to_thread(_trimmed, given.steps, room)
        whole = given.kept + items
        sent = await asyncio.to_thread(sizes.without_oldest_media, whole, size_limit, 1)
        if (fill := sizes.fill(sent, size_limit)) > 1:
            room = int(total_tokens(items) * min(FULL / fill, 0.9))
            continue
        is_cut = given.format.binds_reasoning and (items is not given.steps or sent is not whole)
        if (is_cut or given.model != given.envelope.model) and steps.can_detach(sent):
            sent = steps.detached(sent)  # another model, or another history, can't use this reasoning
        outcome = await given.send(call, call.close(sent))
        if not (overflow := outcome.overflow) or (overflow.measure == "tokens" and not shrinks):
            return outcome, unseen
        if overflow.measure == "tokens":
            room = int(total_tokens(items) * _SHRINK)
        else:
            most = max(int(getattr(sizes.size_of(sent), overflow.measure) * _SHRINK), 1)
            size_limit = size_limit.lowered(sizes.Size(**{overflow.measure: most}))
    raise ProducerError("overflow")


def failure(outcome: Outcome, *, unsupported: bool = False) -> ProducerError:
    """For a call that didn't complete."""
    is_passing = not outcome.ended or outcome.status == 200 or outcome.status >= 500
    retryable = is_passing and not unsupported
    return ProducerError(outcome.cause, retryable=retryable, unsupported=unsupported, retry_after=outcome.retry_after)


def _trimmed(items: list[Item], room: int) -> tuple[list[Item], int]:
    """The newest steps within `room`, and how many were dropped."""
    if total_tokens(items) <= room:
        return items, 0
    # Tool outputs go first: one huge result shouldn't cost all the steps before it.
    if cut := trimming.cut_to(items, room, recall=False):
        return cut, 0
    cuts, start, size, end = steps.cuts(items), len(items), total_tokens(_task(items, room)), len(items)
    for position in reversed([0, *cuts]):
        size += sum(min(item.tokens, room // 4) for item in items[position:end])
        if size > room and start < len(items):
            break
        start = end = position
    for position in [start, *(cut for cut in cuts if start < cut < len(items))][:20]:
        opening = [] if any(item.kind is Kind.USER for item in items[position:][:1]) else _task(items[:position], room)
        rest = [*opening, *steps.open_async_calls(items[:position]), *trimming.from_cut(items, position)]
        rest = [item.shortened(room // 4) if item.kind is Kind.USER else item for item in rest]
        if position < len(items) and (cut := trimming.cut_to(rest, room, recall=False)):
            return cut, len(steps.output_starts(items[:position]))
    raise NoRoomError("no step fits")


def _task(items: list[Item], room: int) -> list[Item]:
    """It goes ahead of steps that lost their start. Many servers also refuse a history that the model opens."""
    return [item.shortened(room // 10) for item in items[:8] if item.kind is Kind.USER][-1:]
