"""The last stage: record what the upstream accepted and answered.

What a later request depends on (a checkpoint, a hidden call, usage under a quota) is committed before the client can
send that request. Other counts are written in batches.
"""

from dataclasses import replace
from functools import partial

from foldline.context import hidden_calls
from foldline.context.body_cache import BodyCache
from foldline.context.counting import ReportedUsage
from foldline.engine.deferred import Deferred
from foldline.engine.ports import HistorySource, LoadedHistory
from foldline.engine.recall import RecallRounds
from foldline.formats.items import total_tokens
from foldline.formats.outcome import Outcome, Usage
from foldline.state import accounting
from foldline.state.accounts import Accounts
from foldline.state.conversations import Conversations
from foldline.state.limits import Limits
from foldline.state.marks import MarkWriter
from foldline.state.prompt import Prompt
from foldline.store.async_store import AsyncStore
from foldline.store.records import Record, Splice


class Recorder:
    """Writes to the store and to the caches that the next request will read."""

    def __init__(
        self,
        store: AsyncStore,
        accounts: Accounts,
        bodies: BodyCache,
        conversations: Conversations,
        marks: MarkWriter,
        limits: Limits,
        deferred: Deferred,
    ) -> None:
        self._store, self._accounts, self._bodies, self._marks = store, accounts, bodies, marks
        self._conversations, self._limits, self._deferred = conversations, limits, deferred

    def accept(self, prompt: Prompt, loaded: LoadedHistory) -> None:
        """Called once, before the client sees anything of an answer."""
        if loaded.generates and not loaded.is_aside:
            self._conversations.claim(prompt.request.conversation, prompt.request.history)
        self._deferred.add(partial(self._remember, prompt, loaded))

    async def keep_checkpoint(self, prompt: Prompt) -> Prompt:
        """The upstream has accepted the prompt, so its checkpoint counts."""
        prompt.request.conversation.checkpoint = (prompt.would_be or prompt).view.checkpoint
        if not prompt.unsaved:
            return prompt
        await self._commit(prompt, list(prompt.unsaved))
        return replace(prompt, unsaved=())

    def count(self, prompt: Prompt, outcome: Outcome | None, purpose: str = "turn") -> Usage:
        """One round's usage: the upstream's, or Foldline's estimate where it gave none or the call was given up."""
        request, governed = prompt.request, (prompt.would_be or prompt).exact()
        pressure, view = self._limits.pressure(governed), governed.view
        folded_away = max(view.raw_tokens() + request.envelope.tokens - governed.estimate, 0) if view.checkpoint else 0
        saved = round(folded_away * pressure.ratio)
        # In shadow mode the upstream got, and billed, what compaction would have spared it.
        estimate, unspared = (governed.estimate + folded_away, saved) if prompt.would_be else (governed.estimate, 0)
        usage = outcome.usage if outcome else Usage()
        if not usage.input:
            usage = Usage(pressure.tokens + unspared, output=total_tokens(outcome.output if outcome else ()))
        reported = ReportedUsage(prompt.view.checkpoint_id, request.model, estimate, usage.input)
        is_measured = bool(outcome and outcome.measures_input) and (reported.credible or request.history.has_compaction)
        sent = max(usage.input - unspared, 0) if is_measured else pressure.tokens
        if is_measured:
            request.conversation.reported = reported
        if outcome and outcome.succeeded and not outcome.pending:
            self._limits.learn_from_answer(governed, sent, reported if is_measured else None)
        turn = accounting.turn(governed, purpose, request.model, usage)
        if purpose == "turn":
            turn.digest, turn.limit_tokens, turn.shadow = (
                request.history.lasting_head,
                pressure.limit or 0,
                bool(prompt.would_be),
            )
            turn.sent_tokens, turn.raw_tokens = sent, sent + saved
            accounting.add_saving(turn, governed, usage)
            if request.history.first_output is None and outcome and outcome.output:
                # Many conversations open alike, and the answer tells them apart.
                turn.digest = request.history.head_after(outcome.output)
                self._conversations.mark(request.conversation, turn.digest)
        self._store.note(accounting.conversation(prompt), turn)
        if purpose == "turn" and outcome and outcome.output:
            self._marks.note(request, outcome.output)
        return usage

    async def conclude(self, prompt: Prompt, source: HistorySource, rounds: RecallRounds | None) -> None:
        """Keeps what the request that continues this answer will need."""
        request, state = prompt.request, prompt.request.conversation
        records = await source.record(
            prompt, *((rounds.shown, rounds.unsent) if rounds else (source.reply.outcome.output, []))
        )
        if rounds and (calls := rounds.hidden_calls):
            for key in hidden_calls.keys_for(request.history, rounds.shown):
                state.hidden_calls = state.hidden_calls | {key: calls}
                records.append(Splice(key, request.tenant, **request.owner, exchange=calls.dump(request.redact)))
        await self._commit(prompt, records)

    async def flush(self) -> None:
        await self._store.commit()

    def _remember(self, prompt: Prompt, loaded: LoadedHistory) -> None:
        request = prompt.request
        if loaded.reaches_upstream:
            self._accounts.accepted[request.account] = True
        if loaded.is_aside:
            return
        self._bodies.remember(request.body, request.extends)
        if loaded.generates and request.store_generation == self._store.generation:
            self._conversations.remember(request.conversation, request.history)

    async def _commit(self, prompt: Prompt, records: list[Record]) -> None:
        """If the store has lost writes since the request began, these may refer to lost records, and are dropped."""
        if records and prompt.request.store_generation == self._store.generation:
            await self._store.commit(accounting.conversation(prompt), *records)
