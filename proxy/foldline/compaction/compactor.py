"""The one lifecycle of a compaction, whatever its trigger and producer: decide, produce, install.

A request waits for a producer only if it would otherwise overflow, or if someone asked for this compaction.
"""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from cachetools import TTLCache

from foldline import faults, metrics
from foldline.compaction.fallback import Ladder
from foldline.compaction.hooks.verdicts import StoppedError
from foldline.compaction.install import install
from foldline.compaction.jobs import Job, Jobs, recipe_for
from foldline.compaction.producers import MODEL_FREE
from foldline.context import decision, fold_point
from foldline.context.budgets import Space
from foldline.context.decision import Need
from foldline.context.fold_point import Folds
from foldline.context.history import digest
from foldline.context.view import View
from foldline.engine import resolve
from foldline.errors import ApiError
from foldline.formats import steps
from foldline.formats.items import total_tokens
from foldline.state.accounting import Cause
from foldline.state.request import Situation

MANUAL_HEADER = "x-foldline-compact"
_MISSES_ALLOWED = 2


class Lifecycle:
    def __init__(self, cache_bytes: int) -> None:
        self._ladder = Ladder()
        self.jobs = Jobs(self._ladder, cache_bytes)
        # By a pair of items near the end of a history that was compacted: its fold, and the misses in a row before it.
        self._attempts: TTLCache[bytes, tuple[bytes, int]] = TTLCache(65_536, 3_600)

    async def govern(self, s: Situation, *, only_to_fit: bool = False) -> None:
        order = await self._order(s)
        if not (order or self._pressure(s)):
            return
        s.refine()
        cause = order or self._pressure(s)
        if cause and cause.trigger != "manual" and cause.need is not Need.PREPARE and s.trail.warm:
            await resolve.look_up_checkpoint(s)
            cause = self._pressure(s)
        if not cause or (only_to_fit and cause.need is not Need.NOW):
            return
        with suppress(StoppedError):
            if await self.compact(s, cause) and cause.trigger == "client" and not s.envelope.is_delta:
                s.lead = s.sealed()
                s.measure()

    async def compact(self, s: Situation, cause: Cause) -> bool:
        """Whether a checkpoint was installed. Raises StoppedError or ApiError at a hook's word."""
        try:
            return await self._compact(s, cause)
        except (StoppedError, ApiError):
            raise
        except Exception as error:
            faults.report("compaction_failed", error, conversation=s.trail.conversation.id)
            return False

    async def _compact(self, s: Situation, cause: Cause) -> bool:
        job, churns = await self._job(s, cause) if s.can_compact else (None, False)
        if not job:
            return False
        await job.cleared.wait()
        defers = s.settings.prepares and cause.trigger == "auto" and not job.has_material
        waits = cause.need is Need.NOW or (cause.need is Need.COMPACT and not (job.rungs and defers))
        if not (waits or job.task.done()):
            s.trail.prepared = job.recipe, job.fold
            return False
        if job.rungs and not job.has_material:
            metrics.STALLS.inc()
        product = await asyncio.shield(job.task)
        if cause.need is Need.PREPARE:
            s.trail.prepared = job.recipe, job.fold
            return False
        if job.cause.reason == "model_downshift":
            cause = replace(cause, reason=job.cause.reason)
        installed = await install(s, product, cause, archived=not churns)
        self.jobs.drop(job)
        return installed

    async def _order(self, s: Situation) -> Cause | None:
        action = "" if s.settings.locks("manual") else s.incoming.caller.seen.get(MANUAL_HEADER, "").strip().lower()
        if action not in ("", "now", "reset"):
            raise ApiError(400, "invalid_header", f"The header {MANUAL_HEADER} must be 'now' or 'reset'.")
        ledger, orders = s.services.ledger, s.services.orders
        if orders and s.can_compact and (order := orders.pop(s.trail.conversation.id, None)):
            action = order.action if await ledger.change(ledger.store.take_order, order.id) else action
        made = s.view.window.checkpoint if s.view.window else None
        if (
            made
            and (made.trigger, made.anchor) == ("manual", s.history.head)
            and action in ("now", made.implementation)
        ):
            return None  # a retry of the request that made it
        return Cause("manual", "user_requested", producer="reset" if action == "reset" else "") if action else None

    @staticmethod
    def _pressure(s: Situation) -> Cause | None:
        settings, pressure = s.settings, s.pressure
        prepares = settings.prepares and settings.producer not in MODEL_FREE and not settings.shadow
        if (need := decision.need(pressure, settings, prepares=prepares)) is Need.NONE:
            return None
        reason = decision.threshold(pressure, settings)[1]
        if reason == "client_threshold":
            return None if need is Need.PREPARE else Cause("client", reason, need)
        if s.incompatible and need is not Need.PREPARE:
            return Cause("auto", "comp_hash_changed")
        if s.larger_model and reason != "growth":
            return Cause("auto", "model_downshift", need, model=s.larger_model)
        return Cause("auto", reason, need)

    async def _job(self, s: Situation, cause: Cause) -> tuple[Job | None, bool]:
        """The job to use, if any, and whether the client keeps editing what is folded."""
        producer = "baseline" if s.settings.shadow else cause.producer or s.settings.producer
        recipe, prepared = recipe_for(s, producer), s.trail.prepared
        if cause.need is Need.PREPARE and prepared and prepared[0] == recipe and not self.jobs.has_failed(*prepared):
            return None, False
        growth = 0
        if cause.need is Need.PREPARE:
            growth = math.ceil((decision.threshold(s.pressure, s.settings)[0] - s.tokens) / s.ratio)
        plan, worthwhile = await asyncio.to_thread(_plan, s.view, s.space, s.estimate, growth, cause, producer)
        if job := self.jobs.find(s, recipe, plan):
            return job, False
        if not (worthwhile or cause.need is Need.NOW):
            return None, False
        misses = self._misses(s, plan.best) if cause.trigger == "auto" else 0
        if producer not in MODEL_FREE and (misses >= _MISSES_ALLOWED or _needs_no_model(s, plan.best, cause)):
            producer = "baseline"
        rungs = [] if producer in MODEL_FREE else self._ladder.rungs(s, producer, cause.model)
        if cause.need is Need.PREPARE and not rungs:
            return None, False
        job = self.jobs.start(s, recipe_for(s, producer), plan, cause, producer, rungs)
        return job, misses >= _MISSES_ALLOWED

    def _misses(self, s: Situation, fold: int) -> int:
        """How many compactions in a row came to nothing because the client then edited what they had folded."""
        history, end = s.history, steps.settled(s.history.items)
        marks = [item.fingerprint for item in history.items[max(end - 400, 0) : end]]
        keys = [digest(s.tenant.encode(), *pair) for pair in pairwise(marks)][::-1]
        earlier, misses = next(filter(None, map(self._attempts.get, keys)), (history.seed, 0))
        misses = misses + 1 if history.position(earlier) is None else 0
        for key in keys[:4]:
            self._attempts[key] = history.digest_at(fold), misses
        return misses


def _plan(view: View, space: Space, size: int, growth: int, cause: Cause, producer: str) -> tuple[Folds, bool]:
    """Where to fold, and whether that is worth it."""
    if cause.trigger != "auto":
        return fold_point.on_request(view, space, size, reset=producer == "reset"), True
    found = fold_point.under_pressure(view, space, growth, urgent=cause.need is Need.NOW, reset=producer == "reset")
    return found, fold_point.is_worthwhile(view, found.best, space, size, growth)


def _needs_no_model(s: Situation, fold: int, cause: Cause) -> bool:
    """There is nothing new to summarise, or no summary could make the request fit."""
    items = s.history.items
    hopeless = cause.trigger == "auto" and total_tokens(items[steps.settled(items) :]) > s.space.room
    return fold <= s.view.fold or hopeless
