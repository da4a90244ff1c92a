"""Carry out a decision to compact: choose the fold point, find or start its job, and install the result.

A request waits near the limit or a price step, for a checkpoint that its model can't read, or when told to.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise

from cachetools import TTLCache

from foldline import faults, metrics
from foldline.compaction.fallback import Fallback
from foldline.compaction.hooks.verdicts import Hooks, StoppedError
from foldline.compaction.install import Installer
from foldline.compaction.jobs import Job, Jobs, recipe_for
from foldline.compaction.producers.model_free import BASELINE
from foldline.context import fold_point
from foldline.context.decision import Decision, Need, Signals, decide, threshold
from foldline.context.fold_point import FoldPoints
from foldline.context.history import digest
from foldline.context.stand_in import ReplacementInput
from foldline.errors import ApiError
from foldline.formats import steps
from foldline.formats.items import total_tokens
from foldline.formats.outcome import Outcome
from foldline.state import accounting
from foldline.state.limits import Limits
from foldline.state.prompt import Prompt
from foldline.store.async_store import AsyncStore

_WASTED_ALLOWED = 2
_CLIENT_ASKED = Decision("client", "client_requested")


class Compactor:
    """Every compaction goes through here, so each has its hooks and its event."""

    def __init__(
        self, jobs: Jobs, fallback: Fallback, installer: Installer, hooks: Hooks, store: AsyncStore, limits: Limits
    ) -> None:
        self._jobs, self._fallback, self._installer = jobs, fallback, installer
        self._hooks, self._store, self._limits = hooks, store, limits
        # From the hash of two recent items, to the digest at the fold and the wasted compactions in a row.
        self._attempts: TTLCache[bytes, tuple[bytes, int]] = TTLCache(65_536, 3_600)

    def decide(
        self,
        prompt: Prompt,
        *,
        order: str = "",
        client_asked: bool = False,
        overflowed: bool = False,
        unreadable: bool = False,
    ) -> Decision | None:
        signals = Signals(order, client_asked, overflowed, unreadable, prompt.other_family, prompt.request.larger_model)
        return decide(self._limits.pressure(prompt), prompt.request.settings, signals)

    async def compact(self, prompt: Prompt, decision: Decision | None) -> Prompt:
        """Returns `prompt` itself unless a checkpoint was installed. Raises ApiError only if a hook stops the turn."""
        if not (decision and prompt.request.can_compact):
            return prompt
        try:
            exact = prompt.exact()
            return prompt if (compacted := await self._compact(exact, decision)) is exact else compacted
        except StoppedError:
            return prompt
        except ApiError:
            raise
        except Exception as error:
            faults.report("compaction_failed", error, conversation=prompt.request.conversation.record.id)
            return prompt

    async def delegate(self, prompt: Prompt, implementation: str, run: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """For a compaction that the client asked of the upstream. `run` passes the request on."""
        await self._hooks.ask(prompt, _CLIENT_ASKED, implementation)
        outcome = await run()
        if outcome.compactions:
            await self._hooks.ask(prompt, _CLIENT_ASKED, implementation, total_tokens(outcome.output))
            self.observe(prompt, implementation, outcome)
        return outcome

    def observe(self, prompt: Prompt, implementation: str, outcome: Outcome) -> None:
        """Records a compaction that the client had the upstream make."""
        tokens = self._limits.pressure(prompt.exact()).tokens, total_tokens(outcome.output)
        seconds = time.monotonic() - prompt.request.started
        event = accounting.event(prompt, "client", _CLIENT_ASKED, implementation, tokens, seconds)
        self._store.note(accounting.conversation(prompt), event)

    async def _compact(self, prompt: Prompt, decision: Decision) -> Prompt:
        job, is_wasteful = await self._job(prompt, decision)
        if not job:
            return prompt
        await job.hook_wait_over.wait()
        can_finish_in_background = (
            job.is_waiting_for_model and prompt.request.settings.prepares and decision.trigger == "auto"
        )
        if decision.need is Need.PREPARE or (
            decision.need is Need.WHEN_READY and can_finish_in_background and not job.task.done()
        ):
            if job.task.done():
                job.task.result()  # a hook may have stopped it
            prompt.request.conversation.prepared = job.recipe, job.fold
            return prompt
        if job.is_waiting_for_model:
            metrics.STALLS.inc()
        result = await asyncio.shield(job.task)
        if job.decision.reason == "model_downshift":
            decision = decision._replace(reason=job.decision.reason)
        reading = job.take_reading(prompt.request.history)
        installed = await self._installer.install(prompt, result, reading, decision, archives=not is_wasteful)
        self._jobs.drop(job)
        return installed

    async def _job(self, prompt: Prompt, decision: Decision) -> tuple[Job | None, bool]:
        """The job to use, if any, and whether the client keeps editing what is folded."""
        request, pressure = prompt.request, self._limits.pressure(prompt)
        name = decision.producer or request.settings.producer
        recipe, prepared = recipe_for(prompt, name, pressure.limit), request.conversation.prepared
        growth = 0
        if decision.need is Need.PREPARE:
            if prepared and prepared[0] == recipe and not self._jobs.has_failed(*prepared):
                return None, False
            growth = math.ceil((threshold(pressure, request.settings)[0] - pressure.tokens) / pressure.ratio)
        producers, budget = self._fallback.named(prompt, name), self._limits.budget(prompt)
        folds, is_worthwhile = await asyncio.to_thread(
            fold_point.choose,
            prompt.view,
            budget,
            decision,
            prompt.estimate,
            growth,
            keeps_recent=producers[0].keeps_recent_steps,
        )
        if job := self._jobs.find(request.history, recipe, folds):
            return job, False
        if not (is_worthwhile or decision.need is Need.NOW):
            return None, False
        is_wasteful = decision.trigger == "auto" and self._wasted(prompt, folds) >= _WASTED_ALLOWED
        unanswered = total_tokens(request.history.items[steps.settled(request.history.items) :])
        cannot_fit = decision.trigger == "auto" and unanswered > budget.room
        if producers[0].calls_model and (is_wasteful or cannot_fit or folds.best <= prompt.view.fold):
            producers, name, recipe = [BASELINE], BASELINE.name, recipe_for(prompt, BASELINE.name, pressure.limit)
        candidates = self._fallback.candidates(prompt, producers, decision.model)
        calls_model = any(each.producer.calls_model for each in candidates)
        if decision.need is Need.PREPARE and not calls_model:
            return None, False
        job = Job(recipe, request.history.digest_at(folds.best), decision, name, candidates, calls_model)
        layout = ReplacementInput(prompt.view, budget, request.settings, request.redact, prompt.can_recall, index=True)
        return self._jobs.start(job, prompt, folds, layout), is_wasteful

    def _wasted(self, prompt: Prompt, folds: FoldPoints) -> int:
        """How many compactions in a row came to nothing because the client then edited what they had folded."""
        history = prompt.request.history
        end = steps.settled(history.items)
        marks = [item.fingerprint for item in history.items[max(end - 400, 0) : end]]
        keys = [digest(prompt.request.tenant.encode(), *pair) for pair in pairwise(marks)][::-1]
        earlier, wasted = next(filter(None, map(self._attempts.get, keys)), (history.seed, 0))
        wasted = wasted + 1 if history.position(earlier) is None else 0
        for key in keys[:4]:
            self._attempts[key] = history.digest_at(folds.best), wasted
        return wasted
