"""Get material from the best producer that works.

The policy's producer, with its own model and then the request's; then none, which needs no network. A producer that
keeps failing is left alone for longer and longer.
"""

import asyncio
import time
from dataclasses import replace
from functools import partial

import structlog
from cachetools import TTLCache

from foldline import metrics
from foldline.codec.tokens import cut_middle
from foldline.compaction.producers import PRODUCERS
from foldline.compaction.producers.fitting import Brief
from foldline.context import sizes
from foldline.context.counting import Reading
from foldline.context.folded_state import NO_MATERIAL
from foldline.context.notes import Material
from foldline.context.user_messages import CHECKPOINT_PREFIX, is_checkpoint
from foldline.errors import ApiError, NoRoomError, ProducerError
from foldline.formats.items import Item, Kind, has_unseen, message, total_tokens
from foldline.formats.responses import models
from foldline.formats.responses.outcome import Outcome, Usage
from foldline.state import accounting, limits
from foldline.state.request import Situation

log = structlog.get_logger()
Rung = tuple[str, str]  # producer and model

_AUTO = ("remote_v2", "remote_v1", "summary")
# In seconds, for one call and for all that one request causes. SDKs give up on the waiting request at 600.
_LONGEST_CALL, LONGEST_WAIT = 240, 360
_FIRST_REST, _LONGEST_REST = 5, 300


class Ladder:
    def __init__(self) -> None:
        self._failures: TTLCache[tuple[str, Rung], tuple[int, float]] = TTLCache(65_536, 2 * _LONGEST_REST)

    def rungs(self, s: Situation, producer: str, first_model: str) -> list[Rung]:
        """Those worth trying now."""
        own = s.envelope.model
        holds_opaque = s.history.has_compaction or any(item.kind is Kind.COMPACTION for item in s.view.replacement)
        rungs = []
        for name in _AUTO if producer == "auto" else (producer,):
            preferred = s.settings.summary_model if name == "summary" else None
            for model in dict.fromkeys([first_model or preferred or own, own]):
                foreign = limits.comp_hash(s.policy, model) != s.comp_hash
                if not (foreign and (holds_opaque or name != "summary")):
                    rungs.append((name, model))
        return [rung for rung in rungs if self._is_open(s, rung)]

    def _is_open(self, s: Situation, rung: Rung) -> bool:
        _, resting_until = self._failures.get((s.account, rung), (0, 0))
        return time.monotonic() >= resting_until and (s.account, rung[0]) not in s.services.lacking

    async def climb_down(self, s: Situation, fold: int, rungs: list[Rung]) -> Material:
        failed: list[str] = []
        for rung in rungs:
            if time.monotonic() > s.started + LONGEST_WAIT:
                failed.append(f"{rung[0]} with {rung[1]}: no time left")
                continue
            try:
                material = await PRODUCERS[rung[0]](await _brief(s, fold, *rung))
                if total_tokens(material.opaque) > s.space.usable // 2:
                    raise ProducerError("its item would crowd the window")
            except ProducerError as error:
                failed.append(f"{rung[0]} with {rung[1]}: {error}")
                self._failed(s, rung, error)
                continue
            self._failures.pop((s.account, rung), None)
            summary = s.redact(material.summary)
            return replace(material, summary=summary, detail="; ".join(failed))
        return replace(NO_MATERIAL, detail="; ".join(failed) or "every producer is resting")

    def _failed(self, s: Situation, rung: Rung, error: ProducerError) -> None:
        metrics.FAULTS.labels("producer").inc()
        log.warning(
            "producer_failed", conversation=s.trail.conversation.id, producer=rung[0], model=rung[1], cause=str(error)
        )
        if isinstance(error, NoRoomError):
            return
        if error.unsupported:
            s.services.lacking[s.account, rung[0]] = True
        count, _ = self._failures.get((s.account, rung), (0, 0))
        rest = min(_FIRST_REST * 2 ** min(count - 1, 10), _LONGEST_REST) if count else 0
        self._failures[s.account, rung] = count + 1, time.monotonic() + max(rest, min(error.retry_after, _LONGEST_REST))


async def _brief(s: Situation, fold: int, producer: str, model: str) -> Brief:
    services, view = s.services, s.view
    stated = await services.limits.stated(s.policy, s.incoming.caller, s.account, model, s.estimate)
    limit = services.limits.for_input(stated, s.tenant, model, 0) or 2 * s.tokens + 10_000
    if s.ceiling.tokens and model == s.envelope.model:  # a call of Foldline's has no output cap
        limit = min(limit, s.ceiling.tokens + s.envelope.output_cap)
    room = int(limit / max(services.limits.ratio(s.tenant, model), 1)) - (s.fixed - total_tokens(view.history.preamble))
    steps = view.between(view.cursor, fold)
    if producer != "summary":  # an opaque item can't be redacted afterwards
        steps = await asyncio.to_thread(s.redact.items, steps)
    return Brief(
        ask=partial(_ask, s, model, bool(stated)),
        envelope=s.envelope,
        changes=s.changes(),
        model=model,
        comp_hash=s.comp_hash,
        limit=room - s.recall_tokens,
        size_limit=s.size_limit.less(sizes.Size(s.envelope.size + 1_000)),
        kept=view.history.preamble + view.replacement + _crowded_out(s),
        steps=steps,
        prompt=s.settings.summary_prompt,
        summary_tokens=s.space.budget("summary"),
    )


def _crowded_out(s: Situation) -> list[Item]:
    """The last checkpoint's material, where a large input left no room for it. The new material replaces it."""
    if not s.view.window:
        return []
    notes, shown = s.view.window.notes, s.view.replacement
    summary = cut_middle(notes.summary, s.space.budget("summary"))
    is_shown = not summary or any(is_checkpoint(item) and summary in item.text for item in shown)
    opaque = [item for item in notes.opaque if all(item.raw != each.raw for each in shown)]
    return opaque + ([] if is_shown else [message(f"{CHECKPOINT_PREFIX} The summary so far:\n{summary}")])


async def _ask(
    s: Situation, model: str, is_stated: bool, path: str, body: bytes, purpose: str, item_tokens: int
) -> Outcome:
    services, estimate = s.services, item_tokens + s.envelope.tokens
    tokens, caller = round(estimate * services.limits.ratio(s.tenant, model)), s.incoming.caller
    may_be_lite = model == s.envelope.model or models.speaks_lite(model)
    lite = models.lite_mark(s.envelope.values, caller.seen) if may_be_lite else ""
    try:
        async with asyncio.timeout(
            min(services.upstream.timeout, _LONGEST_CALL, s.started + LONGEST_WAIT - time.monotonic())
        ):
            outcome = await services.upstream.generate(caller, path, body, purpose, lite)
    except (ApiError, TimeoutError) as error:
        if isinstance(error, ApiError) and error.status != 504:
            raise ProducerError(error.code, retryable=error.status == 502) from None
        if s.account in services.accepted:  # the upstream bills what it was still working on
            await accounting.own_call(s, purpose, model, Usage(tokens))
        raise ProducerError("timeout") from None
    is_seen = not has_unseen(s.view.items())
    if overflow := outcome.overflow:
        metrics.OVERFLOWS.inc()
        if is_seen and overflow.measure == "tokens":
            guess = services.limits.overflowed(s.tenant, model, overflow, tokens, estimate, 0, sizes.NO_LIMIT)
            # Only the client's own requests may overrule what is known of a limit.
            if not (is_stated or services.limits.doubts(s.tenant, model, tokens)):
                services.limits.confirm(s.tenant, model, guess, 0)
    elif outcome.status < 300:
        usage = outcome.usage if outcome.usage.input else Usage(tokens, 0, total_tokens(outcome.output))
        reading = Reading("", model, estimate, usage.input) if outcome.measures_input and is_seen else None
        if outcome.succeeded:
            services.limits.accepted(s.tenant, model, reading.reported if reading else tokens, reading)
        await accounting.own_call(s, purpose, model, usage)
    return outcome
