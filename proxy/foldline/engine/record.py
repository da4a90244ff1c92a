"""The last stage: record what the upstream accepted and answered.

What a later request depends on (a checkpoint, a link, an exchange, a quota) is committed before the client can send
that request. Counts are batched.
"""

import asyncio
from dataclasses import replace

from foldline import metrics
from foldline.context import hidden_calls
from foldline.context.counting import Reading
from foldline.engine.recall import Recalling
from foldline.formats.items import Kind, has_unseen, total_tokens
from foldline.formats.responses.outcome import Outcome, Usage
from foldline.formats.responses.rounds import Disguise
from foldline.responses import links
from foldline.responses.sealed_items import is_sealed
from foldline.state import accounting
from foldline.state.request import Situation
from foldline.store.records import OutputItem, Record, Splice, Turn

_SURPRISE = 0.1  # a change in the ratio


class Observer:
    def __init__(self, s: Situation) -> None:
        self._s = s
        self.accepted = False
        self.usage = Usage()
        self._urgent = False

    @property
    def has_duties(self) -> bool:
        """Whether anything must be recorded before the client sees the response end."""
        return self.counts_at_once or self._s.envelope.stored or self._s.incoming.line.is_socket

    @property
    def counts_at_once(self) -> bool:
        return self._urgent or accounting.has_quota(self._s.settings.quota)

    async def accept(self) -> None:
        """Called before the client sees anything of a response."""
        s = self._s
        if self.accepted:
            return
        self.accepted, self._urgent = True, s.trail.is_new  # another replica may get a new conversation's next step
        s.trail.window = s.view.window
        if not s.warms_up:
            s.services.trails.claim(s.trail, s.history)
        s.services.afterwards.add(self._remember)
        if s.unsaved and s.records_are_intact:
            records, s.unsaved = s.unsaved, []
            await s.services.ledger.commit(accounting.conversation(s), *records)

    def _remember(self) -> None:
        s = self._s
        if not s.is_answered_locally:
            s.services.accepted[s.account] = True
        s.services.bodies.remember(s.body, s.account, s.extends)
        if not s.warms_up and s.records_are_intact:
            s.services.trails.remember(s.trail, s.history)

    def count(self, outcome: Outcome, purpose: str = "turn") -> None:
        """One round's usage: the upstream's, or Foldline's estimate where it gave none."""
        s, shadow = self._s, self._s.settings.shadow
        if s.warms_up and not outcome.output:
            return
        s.refine()
        folded_away = max(s.view.raw_tokens() + s.envelope.tokens - s.estimate, 0) if s.view.window else 0
        saved, expected = round(folded_away * s.ratio), s.tokens
        # In shadow the upstream got, and billed, what compaction would have spared it.
        estimate, unspared = (s.estimate + folded_away, saved) if shadow else (s.estimate, 0)
        self.usage = outcome.usage
        if not self.usage.input:
            self.usage = Usage(input=expected + unspared, output=total_tokens(outcome.output))
        reading = Reading(s.sent_window, s.envelope.model, estimate, self.usage.input)
        measured = outcome.measures_input and (reading.credible or s.history.has_compaction)
        sent = max(self.usage.input - unspared, 0) if measured else expected
        if measured:
            s.trail.reading = reading
        if outcome.succeeded and not outcome.pending:
            self._learn(sent, reading if measured else None)
        turn = accounting.turn(s, purpose, s.envelope.model, self.usage)
        if purpose == "turn":
            self._describe(turn, outcome, sent, saved)
        s.services.ledger.note(accounting.conversation(s), turn)

    def _learn(self, sent: int, reading: Reading | None) -> None:
        """What Foldline can't see it can't count, so a request that holds any says nothing of the model."""
        s, model = self._s, self._s.envelope.model
        surprising = s.ceiling.tokens or (reading and abs((reading.ratio or s.ratio) - s.ratio) > _SURPRISE)
        if surprising and (s.blind or s.overflowed_unseen or has_unseen(s.view.items())):
            return
        if s.overflowed:
            s.services.limits.confirm(s.tenant, model, s.ceiling, s.envelope.output_cap)
        s.services.limits.accepted(s.tenant, model, sent, reading)

    def count_output(self, outcome: Outcome) -> None:
        """For a background response, whose input was counted when it was queued."""
        turn = accounting.turn(self._s, "background", self._s.envelope.model, Usage(output=outcome.usage.output))
        self._s.services.ledger.note(accounting.conversation(self._s), replace(turn, id=outcome.id))

    def _describe(self, turn: Turn, outcome: Outcome, sent: int, saved: int) -> None:
        s = self._s
        turn.digest, turn.limit_tokens, turn.shadow = s.history.head, s.limit or 0, s.settings.shadow
        turn.sent_tokens, turn.raw_tokens = sent, sent + saved
        if saved and not turn.shadow:
            metrics.SAVED.inc(saved)
        if s.history.first_output is None and outcome.output:
            # Many conversations open alike, and the answer tells them apart.
            turn.digest = s.history.head_after(outcome.output)
            s.services.trails.mark(s.trail, turn.digest)

    async def conclude(
        self, outcome: Outcome, disguise: Disguise, recalling: Recalling | None, *, outside: bool
    ) -> None:
        """`outside`: it was generated outside the conversation that the upstream holds."""
        s = self._s
        if not (outcome.succeeded or (outcome.pending and s.envelope.background)):
            return
        shown, owed = (recalling.shown, recalling.owed) if recalling else (outcome.output, [])
        output = [s.lead, *shown] if s.lead else list(shown)
        if outside and not outcome.pending:
            added = [item for item in s.body.added + output if item.kind is not Kind.TRIGGER and not is_sealed(item)]
            await asyncio.shield(s.services.held.append(s.incoming.caller, s.envelope.conversation, added))
        records = self._splice(recalling) if recalling else []
        if outcome.id and not s.incoming.compact_endpoint:
            records += await links.keep(s, outcome, disguise, output, owed, outside=outside)
        if s.envelope.conversation:  # so that erasing either one reaches the other
            owner = s.trail.conversation
            records.append(OutputItem(s.envelope.conversation, s.account, owner.id, owner.root, link=""))
        if records and s.records_are_intact:
            await s.services.ledger.commit(accounting.conversation(s), *records)

    async def commit_if_urgent(self) -> None:
        if self.counts_at_once:
            await self._s.services.ledger.commit()

    def _splice(self, recalling: Recalling) -> list[Record]:
        s, owner = self._s, self._s.trail.conversation
        if not (exchange := recalling.exchange):
            return []
        key = hidden_calls.key_for(s.history, recalling.shown)
        s.trail.exchanges = s.trail.exchanges | {key: exchange}
        dumped = exchange.dump(s.redact)
        return [Splice(key, s.tenant, s.account, conversation=owner.id, root=owner.root, exchange=dumped)]
