"""Turn a job's result into a checkpoint, and into the prompt that uses it."""

import asyncio
import time
from dataclasses import replace

from foldline.codec import jsonio
from foldline.compaction.archive import archive
from foldline.compaction.hooks.verdicts import Hooks
from foldline.compaction.jobs import JobResult
from foldline.context import replacement, sampling, sizes
from foldline.context.decision import Decision, phase
from foldline.context.folded_state import FoldedState
from foldline.context.history import digest
from foldline.context.memory.reading import Reading
from foldline.context.replacement import Replacement
from foldline.context.stand_in import ReplacementInput
from foldline.context.view import LoadedCheckpoint, View
from foldline.formats.items import total_tokens
from foldline.state import accounting
from foldline.state.accounts import Accounts
from foldline.state.limits import Limits
from foldline.state.prompt import Prompt
from foldline.store.async_store import AsyncStore
from foldline.store.records import Checkpoint, Record


class Installer:
    """Builds checkpoints. One counts only once the upstream accepts its prompt, so most are not committed here."""

    def __init__(self, hooks: Hooks, store: AsyncStore, accounts: Accounts, limits: Limits) -> None:
        self._hooks, self._store, self._accounts, self._limits = hooks, store, accounts, limits

    async def install(
        self, prompt: Prompt, result: JobResult, reading: Reading | None, decision: Decision, *, archives: bool
    ) -> Prompt:
        """Returns `prompt` itself if the new one would be no smaller, and nobody asked for it."""
        request, started, output = prompt.request, time.monotonic(), result.output
        pressure, budget = self._limits.pressure(prompt), self._limits.budget(prompt)
        recall = prompt.can_recall and decision.trigger != "client"  # that client will discard the raw history
        given = ReplacementInput(
            prompt.view, budget, request.settings, request.redact, recall, not output.starts_afresh, reading
        )
        built, checkpoint = await asyncio.to_thread(_build, prompt, given, result, decision)
        sent = built.items + prompt.view.between(built.cursor)
        size = budget.fixed + total_tokens(sent)
        helps = size < prompt.estimate or sizes.fill(sent, budget.size) < sizes.fill(
            prompt.view.past_preamble(), budget.size
        )
        if decision.trigger == "auto" and not (sent and (helps or prompt.rejected_checkpoint)):
            return prompt
        if keep := await self._hooks.ask(
            prompt, decision, output.implementation, round(size * pressure.ratio), checkpoint.id
        ):
            result = replace(result, folded=replace(result.folded, notes=result.folded.notes.pinning(keep)))
            built, rebuilt = await asyncio.to_thread(_build, prompt, given, result, decision)
            checkpoint = replace(rebuilt, id=checkpoint.id)

        state, live = request.conversation, set(request.history.digests[built.folded.position :])
        state.hidden_calls = {key: calls for key, calls in state.hidden_calls.items() if key in live}
        loaded = LoadedCheckpoint(checkpoint, built.items, built.folded.notes)
        view = View(request.history, loaded, built.cursor, state.hidden_calls, prompt.view.stale_reasoning)
        new = replace(prompt, view=view, installed_by=decision.trigger)
        sizes_seen = checkpoint.tokens_before, checkpoint.tokens_after = (
            pressure.tokens,
            self._limits.pressure(new).tokens,
        )
        status = "shadow" if request.shadowed_producer else "installed"
        named, seconds = request.shadowed_producer or output.implementation, result.seconds + time.monotonic() - started
        records: list[Record] = [*prompt.unsaved]
        spent = await self._store.read(self._store.sync.lineage_spent, checkpoint.root)
        checkpoint.usage_tokens = spent.tokens if spent else 0
        if archives and request.settings.archive:
            checkpoint.segment, segments = await archive(request, self._store)
            records += segments
        records += [checkpoint, accounting.event(new, status, decision, named, sizes_seen, seconds, output.detail)]
        # An order to compact is used up, so its result is kept even if this request then fails.
        is_ordered = decision.trigger != "auto" and built.fits and not (built.squeezed or prompt.ceiling)
        if (
            is_ordered
            and request.account in self._accounts.accepted
            and request.store_generation == self._store.generation
        ):
            await self._store.commit(accounting.conversation(new), *records)
            records = []
        return replace(new, unsaved=records)


def _build(
    prompt: Prompt, given: ReplacementInput, result: JobResult, decision: Decision
) -> tuple[Replacement, Checkpoint]:
    request, view, history = prompt.request, prompt.view, prompt.request.history
    if (position := history.position(result.fold, result.folded.position)) is None:  # the job was a sibling's
        folded = FoldedState.of(view).advanced(history, view.cursor, given.settings, given.redact).completed()
    else:
        folded = replace(result.folded, position=position)
    built = replacement.build(given, folded)
    # A checkpoint shrunk to fit this request, or asked for by it, is anchored here so earlier forks can't use it.
    needed = (
        history.lasting if built.squeezed or decision.trigger != "auto" or prompt.rejected_checkpoint else built.cursor
    )
    earlier = view.checkpoint.record if view.checkpoint else None
    anchor = history.digest_at(max(needed, (history.position(earlier.anchor) or 0) if earlier else 0))
    encoded = request.redact.stored(built.items)
    return built, Checkpoint(
        id=digest(request.tenant.encode(), view.checkpoint_id.encode(), anchor, encoded)[:8].hex(),
        previous=view.checkpoint_id,
        tenant=request.tenant,
        **request.owner,
        created_at=time.time(),
        anchor=anchor,
        cursor=history.digest_at(built.cursor),
        fold=history.digest_at(built.folded.position),
        folded_items=built.folded.position,
        replaced_tokens=(earlier.replaced_tokens if earlier else 0)
        + sampling.likely_tokens(history.items[view.cursor : built.cursor]),
        replacement=encoded,
        summary=built.folded.notes.dump(),
        memory=built.folded.memory.dump(),
        turn_context=jsonio.dumps(request.redact.value(request.envelope.turn_context(history.preamble))),
        comp_hash=built.folded.notes.compaction_family,
        segment="",
        usage_tokens=0,
        policy=request.resolved.label,
        trigger=decision.trigger,
        reason=decision.reason,
        implementation=result.output.implementation,
        phase=phase(view),
        tokens_before=0,
        tokens_after=0,
    )
