"""What a producer is given, and how it asks the upstream without overflowing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from foldline.context import sizes, trimming
from foldline.context.budgets import FULL
from foldline.errors import NoRoomError, ProducerError, RefusedError
from foldline.formats import edits, steps
from foldline.formats.items import Item, Kind, total_tokens
from foldline.formats.responses import failures
from foldline.formats.responses.outcome import Outcome
from foldline.formats.responses.request import Changes, Envelope

Ask = Callable[[str, bytes, str, int], Awaitable[Outcome]]  # path, body, purpose, estimated tokens

_SHRINK = 0.6
_MOST_SHRINKS = 10


@dataclass(frozen=True, slots=True)
class Brief:
    ask: Ask
    envelope: Envelope
    changes: Changes  # what the conversation's own requests change, which the cache has seen
    model: str
    comp_hash: str
    limit: int  # for the items
    size_limit: sizes.Size
    kept: list[Item]  # the preamble and the previous checkpoint: never dropped
    steps: list[Item]
    prompt: str | None
    summary_tokens: int


@dataclass(frozen=True, slots=True)
class Answered:
    outcome: Outcome
    unseen_steps: int


async def ask_fitting(brief: Brief, path: str, purpose: str, changes: Changes, closing: list[Item]) -> Answered:
    """Sends as much as fits. If that overflows after all, drops the oldest steps and tries again."""
    room = int(brief.limit * FULL) - total_tokens(brief.kept) - total_tokens(closing)
    size_limit = brief.size_limit
    for _ in range(_MOST_SHRINKS):
        items, unseen = await asyncio.to_thread(_trimmed, brief.steps, room)
        sent = await asyncio.to_thread(sizes.without_oldest_media, brief.kept + items + closing, size_limit, 1)
        if (fill := sizes.fill(sent, size_limit)) > 1:
            room = int(total_tokens(items) * min(FULL / fill, 0.9))
            continue
        if brief.model != brief.envelope.model and steps.can_detach(sent):
            sent = steps.detached(sent)  # another model can't read this one's reasoning
        body = brief.envelope.body(sent, {**brief.changes, **changes})
        outcome = await brief.ask(path, body, purpose, total_tokens(sent))
        if outcome.completed:
            return Answered(outcome, unseen)
        if not outcome.overflow:
            transient = not outcome.ended or outcome.status == 200 or outcome.status >= 500
            unsupported = purpose == "compact" and failures.lacks_compaction(outcome.status, outcome.error)
            retryable = transient and not unsupported
            if outcome.status in (400, 422) and not unsupported:
                raise RefusedError(outcome.cause, names_tool_choice="tool_choice" in str(outcome.error))
            raise ProducerError(
                outcome.cause, retryable=retryable, unsupported=unsupported, retry_after=outcome.retry_after
            )
        if (measure := outcome.overflow.measure) == "tokens":
            room = int(total_tokens(items) * _SHRINK)
        else:
            most = max(int(getattr(sizes.size_of(sent), measure) * _SHRINK), 1)
            size_limit = size_limit.lowered(sizes.Size(**{measure: most}))
    raise ProducerError("overflow")


def _trimmed(items: list[Item], room: int) -> tuple[list[Item], int]:
    """The newest steps within `room`, and how many were dropped."""
    if total_tokens(items) <= room:
        return items, 0
    # Tool outputs go first: one huge result shouldn't cost all the steps before it.
    if total_tokens(items) <= 2 * room and (cut := trimming.cut_to(items, room, recall=False)):
        return cut, 0
    task = [edits.shortened(item, room // 10) for item in items[:8] if item.kind is Kind.USER][-1:]
    cuts, start, size, end = steps.cuts(items), len(items), total_tokens(task), len(items)
    for position in reversed([0, *cuts]):
        size += sum(min(item.tokens, room // 4) for item in items[position:end])
        if size > room and start < len(items):
            break
        start = end = position
    for position in [start, *(cut for cut in cuts if start < cut < len(items))][:20]:
        opening = task if not any(item.kind is Kind.USER for item in items[position:][:1]) and position > 8 else []
        rest = [*opening, *steps.open_async_calls(items[:position]), *trimming.from_cut(items, position)]
        rest = [edits.shortened(item, room // 4) if item.kind is Kind.USER else item for item in rest]
        if position < len(items) and (cut := trimming.cut_to(rest, room, recall=False)):
            return cut, len(steps.output_starts(items[:position]))
    raise NoRoomError("no step fits")
