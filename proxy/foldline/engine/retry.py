"""Put right a refusal that the client has seen nothing of, so that the request can be sent again."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from foldline import metrics
from foldline.compaction.compactor import Lifecycle
from foldline.compaction.hooks.verdicts import StoppedError
from foldline.context import hidden_calls
from foldline.engine.route import Route
from foldline.formats.items import has_unseen
from foldline.formats.overflow import Overflow
from foldline.formats.responses import failures, request
from foldline.formats.responses.outcome import Outcome
from foldline.state.accounting import Cause
from foldline.state.limits import Ceiling
from foldline.state.request import Situation

_MOST_RESENDS = 8


class Mending:
    def __init__(self, s: Situation, lifecycle: Lifecycle, route: Route) -> None:
        self._s, self._lifecycle, self._route = s, lifecycle, route
        self._resends = 0

    @property
    def can_heal(self) -> bool:
        return self._s.can_compact and not self._s.settings.shadow

    async def mend(self, outcome: Outcome) -> bool:
        self._s.refine()
        self._resends += 1
        if self._resends > _MOST_RESENDS:
            return False
        if overflow := outcome.overflow:
            return await self._overflow(overflow)
        if self._route.limited_tools and outcome.status in (400, 422):
            self._route.may_limit_tools = False
            return True
        if self._evicted(outcome) or self._orphaned(outcome):
            return True
        return (
            await self._unknown_threshold(outcome) or await self._unreadable(outcome) or await self._suspected(outcome)
        )

    async def _suspected(self, outcome: Outcome) -> bool:
        """A refusal in unknown words gets one smaller resend, if nothing but the request's size explains it."""
        s = self._s
        if s.overflowed or not (self.can_heal and outcome.could_be_overflow):
            return False
        return s.services.limits.suspects(s.tenant, s.envelope.model, s.tokens) and await self._overflow(
            Overflow(certain=False)
        )

    async def _unreadable(self, outcome: Outcome) -> bool:
        """The provider can't decrypt the item that it made for a checkpoint, so that is made again."""
        s, window = self._s, self._s.view.window
        if s.rejected or not (self.can_heal and window and window.notes.opaque):
            return False
        own = {item.id for item in window.notes.opaque}
        named = any(item.id and item.id not in own and item.id in str(outcome.error) for item in s.view.items())
        if named or outcome.error.get("code") != "invalid_encrypted_content":
            return False
        s.rejected, s.view = window.checkpoint.id, s.view._replace(window=None, cursor=0)
        await asyncio.to_thread(s.measure)
        with suppress(StoppedError):
            await self._lifecycle.compact(s, Cause("auto", "comp_hash_changed"))
        return True

    async def _overflow(self, overflow: Overflow) -> bool:
        s = self._s
        metrics.OVERFLOWS.inc(overflow.certain)
        s.overflowed = True
        s.overflowed_unseen |= has_unseen(s.view.items())
        overflow = replace(overflow, input_tokens=0) if s.overflowed_unseen else overflow
        cap = s.envelope.output_cap
        guess = s.services.limits.overflowed(s.tenant, s.envelope.model, overflow, s.tokens, s.estimate, cap, s.size)
        tokens = min(filter(None, (guess.tokens, s.ceiling.tokens)), default=0)
        s.ceiling = Ceiling(tokens, s.ceiling.size.lowered(guess.size), guess.certain)
        if overflow.shared and 0 < overflow.window <= cap + s.fixed:
            return False  # the cap alone is too much, and no compaction cures that
        cause = Cause("auto", "model_downshift" if s.larger_model else "overflow", model=s.larger_model)
        with suppress(StoppedError):
            if self.can_heal and await self._lifecycle.compact(s, cause):
                return True
        return self._route.sent_recall and s.tokens > (s.limit or 0)  # the route now leaves the tool out

    def _evicted(self, outcome: Outcome) -> bool:
        """The upstream's socket has lost a response that Foldline still has."""
        s = self._s
        can_resend = s.chain and not (s.chain.stored or s.blind or self._route.in_full)
        if not (can_resend and failures.forgot_previous(outcome.error)):
            return False
        self._route.in_full = True
        return True

    def _orphaned(self, outcome: Outcome) -> bool:
        """Reasoning that led to recall lacks its follower once the exchange is lost, as under a new credential."""
        s = self._s
        may_have_recalled = self.can_heal and (s.view.window or s.tokens > (s.limit or s.tokens) // 2)
        key = hidden_calls.key_of_output(s.history, failures.parted_id(outcome.error)) if may_have_recalled else None
        if key is None or s.view.exchanges.get(key) == hidden_calls.LOST:
            return False
        s.trail.exchanges = s.trail.exchanges | {key: hidden_calls.LOST}
        s.view, self._route.in_full = s.view._replace(exchanges=s.trail.exchanges), True
        s.measure()
        return True

    async def _unknown_threshold(self, outcome: Outcome) -> bool:
        s = self._s
        was_sent = s.envelope.compact_threshold is not None and request.CONTEXT_MANAGEMENT not in s.changes()
        if not was_sent or s.settings.shadow or not failures.refuses_threshold(outcome.status, outcome.error):
            return False
        s.services.lacking[s.account, request.CONTEXT_MANAGEMENT] = True
        await self._lifecycle.govern(s)
        return True
