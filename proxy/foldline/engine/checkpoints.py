"""Find the longest checkpoint that matches a request, and make its first prompt."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from foldline.context.counting import ReportedUsage
from foldline.context.decision import Need, Signals, decide
from foldline.context.hidden_calls import HiddenCalls
from foldline.context.view import LoadedCheckpoint, View
from foldline.formats.items import image_surplus, total_tokens
from foldline.state.limits import Limits
from foldline.state.prompt import Prompt
from foldline.state.request import Request
from foldline.store import Store
from foldline.store.async_store import AsyncStore
from foldline.store.records import Checkpoint

_HEAVY_BYTES = 40_000  # more than this is counted in a thread


class Checkpoints:
    """Uses the cached checkpoint where it can, and asks the store where another process may know more."""

    def __init__(self, store: AsyncStore, limits: Limits) -> None:
        self._store, self._limits = store, limits

    async def prompt_for(self, request: Request, client_threshold: int | None, *, is_counted: bool) -> Prompt:
        """The prompt is rough only if even that upper bound is too small to call for a compaction."""
        state = request.conversation
        if not state.is_current or not (view := _view(request, state.checkpoint)):
            return await self._from_store(request, client_threshold)
        if is_counted and sum(item.size for item in request.body.added) <= _HEAVY_BYTES:
            prompt = Prompt(request, view, True, client_threshold)
            if not self._need(prompt):
                return prompt
            prompt = prompt.exact()
        else:
            prompt = await asyncio.to_thread(Prompt, request, view, False, client_threshold)
        if self._need(prompt) in (None, Need.PREPARE):
            return prompt
        return await self._from_store(request, client_threshold)  # another process may have compacted it already

    def _need(self, prompt: Prompt) -> Need | None:
        decision = decide(self._limits.pressure(prompt), prompt.request.settings, Signals())
        return decision.need if decision else None

    async def _from_store(self, request: Request, client_threshold: int | None) -> Prompt:
        state, history = request.conversation, request.history
        found, hidden_calls = await self._store.read(_stored, self._store.sync, request) or ([], {})
        state.hidden_calls, state.is_current = hidden_calls | state.hidden_calls, False
        found += [state.checkpoint] if state.checkpoint else []
        found.sort(key=lambda each: (history.position(each.record.anchor) or 0, each.record.created_at), reverse=True)
        other_family, view = False, _view_from(request, None, 0)
        for checkpoint in found:
            other_family |= not _is_readable(checkpoint.record, request)
            if matching := _view(request, checkpoint):
                view, made = matching, checkpoint.record
                if state.is_new and not state.record.parent and made.conversation != state.record.id:
                    state.record = replace(state.record, root=made.root, parent=made.conversation)
                break
        prompt = await asyncio.to_thread(Prompt, request, view, False, client_threshold, other_family)
        self._restore_usage(prompt)
        return prompt

    def _restore_usage(self, prompt: Prompt) -> None:
        """After a restart, or a step served elsewhere, the stored turn says what the upstream last counted."""
        request, view, turn = prompt.request, prompt.view, prompt.request.conversation.stored_turn
        if (
            turn
            and not (turn.shadow or prompt.is_sampled)
            and turn.checkpoint == view.checkpoint_id
            and (at := request.history.position(turn.digest))
        ):
            since = view.between(max(at, view.cursor))
            then = prompt.estimate - total_tokens(since) + image_surplus(since) * request.envelope.scales_images
            reported = ReportedUsage(turn.checkpoint, turn.model, then, turn.sent_tokens)
            if reported.credible:
                request.conversation.reported = reported
                self._limits.accepted((request.tenant, turn.model), reported.reported, reported)


def _is_readable(checkpoint: Checkpoint, request: Request) -> bool:
    return checkpoint.comp_hash in ("", request.compaction_family)


def _view(request: Request, checkpoint: LoadedCheckpoint | None) -> View | None:
    """None if the checkpoint doesn't suit this request."""
    cursor: int | None = 0
    if checkpoint:
        suits = checkpoint.record.tenant == request.tenant and _is_readable(checkpoint.record, request)
        cursor = checkpoint.cursor_in(request.history) if suits else None
    return None if cursor is None else _view_from(request, checkpoint, cursor)


def _view_from(request: Request, checkpoint: LoadedCheckpoint | None, cursor: int) -> View:
    state, history = request.conversation, request.history
    stale = history.position(*state.stale_reasoning) if state.stale_reasoning else 0
    return View(history, checkpoint, cursor, state.hidden_calls, stale or 0)


def _stored(store: Store, request: Request) -> tuple[list[LoadedCheckpoint], dict[bytes, HiddenCalls]]:
    """The latest checkpoint and, if this model can't read it, the latest that it can; and the hidden calls since."""
    history, digests = request.history, request.history.newest_first()
    if not (latest := store.find_checkpoint(request.tenant, digests, None)):
        return [], _hidden_calls(store, request, 0) if request.conversation.record.archives else {}
    records, loaded = [latest], []
    if not _is_readable(latest, request):
        records += filter(None, [store.find_checkpoint(request.tenant, digests, request.compaction_family)])
    for record in records:
        with suppress(ValueError):  # one that this version can't parse is rebuilt
            loaded.append(LoadedCheckpoint.of(record, history))
    return loaded, _hidden_calls(store, request, history.position(records[-1].fold) or 0)


def _hidden_calls(store: Store, request: Request, after: int) -> dict[bytes, HiddenCalls]:
    splices = store.splices(request.tenant, request.history.newest_first(after))
    return {splice.digest: HiddenCalls.load(splice.exchange, request.format) for splice in splices}
