"""The `HistorySource` of a Responses request: its body, a chain, or a conversation that the upstream holds."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from foldline.context import hidden_calls
from foldline.engine.ports import LoadedHistory, Transport
from foldline.engine.whole_history import WholeHistory
from foldline.formats.envelope import Changes
from foldline.formats.items import Item, Kind
from foldline.formats.outcome import Outcome
from foldline.formats.responses import failures
from foldline.formats.responses.compaction_items import TRIGGER, is_sealed
from foldline.formats.responses.envelope import CONTEXT_MANAGEMENT, UNCHAINED, chained_to, of_responses
from foldline.formats.responses.reply import ResponsesReply
from foldline.responses.background import output_usage
from foldline.responses.chains import Chain
from foldline.responses.client_compaction import ClientCompaction
from foldline.responses.conversations import UpstreamConversations, append
from foldline.responses.link_notes import LinkNotes
from foldline.responses.links import Links, SocketTurn, rules_hash
from foldline.state.prompt import Prompt
from foldline.state.request import Request
from foldline.store.records import OutputItem, Record


class SourceParts(NamedTuple):
    """What each of these sources uses."""

    transport: Transport
    socket: SocketTurn | None
    links: Links
    compaction: ClientCompaction


class ResponsesHistory(WholeHistory):
    """The history is in the body, but a later request may still chain from the answer."""

    reply: ResponsesReply

    def __init__(self, loaded: LoadedHistory, given: SourceParts) -> None:
        super().__init__(loaded, given.transport)
        self._socket, self._links, self._compaction = given.socket, given.links, given.compaction
        self._sealed: list[Item] = []  # a compaction item that the client asked for, to put first in the output
        self._was_queued = self._must_send_whole = False

    def client_threshold(self, request: Request) -> int | None:
        return self._compaction.threshold(request)

    def outgoing(self, prompt: Prompt, changes: Changes) -> tuple[list[Item], Changes] | None:
        request = prompt.request
        if prompt.client_threshold is not None:
            changes = {**changes, CONTEXT_MANAGEMENT: None}
        if prompt.installed_by == "client" and not (request.envelope.is_delta or self._sealed):
            self._sealed = [self._compaction.sealed(prompt)]
            self.reply.rounds.earlier = [self._sealed[0].value]
        whole = self._must_send_whole or self._needs_whole(prompt)
        if not (whole or (changes and not request.envelope.is_delta)):
            return self._as_delta(prompt, changes)
        return prompt.items() + [TRIGGER] * request.body.asks_compaction, {**changes, **UNCHAINED}

    def repair(self, prompt: Prompt) -> Prompt | None:
        return self._without_lost_calls(prompt) or self._compaction.after_refusal(prompt, self.reply.outcome)

    async def record(self, prompt: Prompt, shown: list[Item], unsent: list[Item]) -> list[Record]:
        request, outcome, socket = prompt.request, self.reply.outcome, self._socket
        chain = self._links.chain(prompt, self.reply, self._sealed + shown, unsent, on_socket=bool(socket))
        chain.is_stored &= self.loaded.reaches_upstream
        notes, records = await self._describe(request, chain)
        if socket and outcome.id:
            socket.memory.latest, socket.memory.chain = self.reply.rounds.id or outcome.id, chain
        if chain.is_stored and outcome.id and outcome.response.get("object") != "response.compaction":
            link, kept = await self._links.keep(request, self.reply, chain, notes)
            records += kept
            if self._was_queued:
                prices, quota = request.prices(request.model), request.settings.quota
                records.append(output_usage(link, request.identity.payer, request.model, outcome.usage, prices, quota))
            self._was_queued = outcome.pending
        return records

    def finished(self, prompt: Prompt, outcome: Outcome) -> None:
        self._compaction.notice(prompt, outcome, was_asked=bool(self.compact_for_client))

    def _needs_whole(self, prompt: Prompt) -> bool:
        """Whether the upstream, given only what the client sent, would see something other than `prompt`."""
        return super().outgoing(prompt, {}) is not None

    def _as_delta(self, prompt: Prompt, changes: Changes) -> tuple[list[Item], Changes] | None:
        return (prompt.request.body.added, changes) if changes else None

    async def _describe(self, request: Request, chain: Chain) -> tuple[LinkNotes, list[Record]]:
        """Adds what this kind of source knows to the answer's chain, and gives its own notes and records."""
        return LinkNotes(), []

    def _without_lost_calls(self, prompt: Prompt) -> Prompt | None:
        """Reasoning that led to recall lacks its follower once the hidden calls are lost, as under a new credential."""
        request, state = prompt.request, prompt.request.conversation
        key = hidden_calls.key_of_output(request.history, failures.parted_id(self.reply.outcome.error))
        if (
            key is None
            or prompt.view.hidden_calls.get(key) == hidden_calls.LOST
            or not self._compaction.may_have_recalled(prompt)
        ):
            return None
        state.hidden_calls, self._must_send_whole = state.hidden_calls | {key: hidden_calls.LOST}, True
        return replace(prompt, view=prompt.view._replace(hidden_calls=state.hidden_calls))


class Chained(ResponsesHistory):
    """The request names a `previous_response_id`. A checkpoint starts a new chain upstream."""

    def __init__(self, loaded: LoadedHistory, given: SourceParts, chain: Chain) -> None:
        origin = loaded.origin if chain.is_cached else chain.conversation or loaded.origin
        known_by = [*loaded.known_by, chain.conversation]
        super().__init__(loaded._replace(origin=origin, known_by=known_by, is_counted=chain.is_cached), given)
        self.chain = chain

    def repair(self, prompt: Prompt) -> Prompt | None:
        can_resend = not (self.chain.is_stored or self.chain.is_partial or self._must_send_whole)
        if can_resend and failures.forgot_previous(self.reply.outcome.error):
            self._must_send_whole = True  # the upstream's socket has lost a response that Foldline still has
            return prompt
        return super().repair(prompt)

    def _needs_whole(self, prompt: Prompt) -> bool:
        chain, request = self.chain, prompt.request
        is_held = self._socket.transport.holds(chain.upstream_id, chain.is_stored) if self._socket else chain.is_stored
        has_new_start = (chain.checkpoint, chain.rules) != (prompt.view.checkpoint_id, rules_hash(prompt))
        is_changed = (
            (has_new_start and request.can_rewrite) or prompt.earlier_rounds or any(map(is_sealed, request.body.added))
        )
        return not chain.is_partial and bool(is_changed or not (chain.upstream_id and is_held))

    def _as_delta(self, prompt: Prompt, changes: Changes) -> tuple[list[Item], Changes] | None:
        request, ahead = prompt.request, self.chain.unsent
        if self.chain.upstream_id != of_responses(request.envelope).previous:
            changes = {**changes, **chained_to(self.chain.upstream_id)}
        if prompt.rules and self.chain.rules != rules_hash(prompt):  # its start is out of reach, so they join it here
            ahead = [*ahead, request.format.message(prompt.rules, "developer")]
        return (ahead + request.body.added, changes) if changes or ahead else None

    async def _describe(self, request: Request, chain: Chain) -> tuple[LinkNotes, list[Record]]:
        chain.is_partial, chain.may_return = self.chain.is_partial, self.chain.may_return
        return LinkNotes(), []


class InConversation(ResponsesHistory):
    """The request names a `conversation`. Once it is rewritten, Foldline appends each turn to that itself."""

    def __init__(self, loaded: LoadedHistory, given: SourceParts, conversations: UpstreamConversations) -> None:
        super().__init__(loaded, given)
        self.conversations, self.is_listed = conversations, loaded.can_rewrite

    def outgoing(self, prompt: Prompt, changes: Changes) -> tuple[list[Item], Changes] | None:
        outgoing = super().outgoing(prompt, changes)
        self.shown_items_stand_alone = bool(outgoing and "conversation" in outgoing[1])
        return outgoing

    def _needs_whole(self, prompt: Prompt) -> bool:
        return self.is_listed and super()._needs_whole(prompt)

    async def _describe(self, request: Request, chain: Chain) -> tuple[LinkNotes, list[Record]]:
        name, outcome, notes = of_responses(request.envelope).conversation, self.reply.outcome, LinkNotes()
        chain.is_partial = not self.is_listed
        if self.shown_items_stand_alone and outcome.pending:
            self.conversations.unfinished[request.account, name] = (
                self.reply.rounds.id or outcome.id,
                request.body.added,
            )
            notes = LinkNotes(conversation=name, unappended=request.redact.stored(request.body.added).decode())
        elif self.shown_items_stand_alone or not outcome.status:
            added = [
                item
                for item in request.body.added + chain.output
                if item.kind is not Kind.TRIGGER and not is_sealed(item)
            ]
            await asyncio.shield(append(request.caller, name, added))
        return notes, [OutputItem(name, **request.owner, link="")]  # so that erasing either one reaches the other
