"""Keep a response so that a later request can name it as its previous one: a chain in memory, a link in the store."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from foldline.compaction.archive import archive
from foldline.context.history import History, digest
from foldline.engine.ports import Transport
from foldline.formats.items import Item
from foldline.formats.responses.compaction_items import is_sealed
from foldline.formats.responses.envelope import of_responses
from foldline.formats.responses.items import ResponsesItem, without_uploads
from foldline.formats.responses.reply import ResponsesReply
from foldline.responses.background import Background
from foldline.responses.chains import Chain, Chains
from foldline.responses.link_notes import LinkNotes
from foldline.responses.sealed_items import Seals
from foldline.state.prompt import Prompt
from foldline.state.request import Request
from foldline.store.async_store import AsyncStore
from foldline.store.records import Link, OutputItem, Record


class LaneTransport(Transport, Protocol):
    """How a WebSocket lane's turns reach the upstream."""

    passes_ids: bool  # the upstream can be asked about a previous response that Foldline doesn't know

    def holds(self, response_id: str, stored: bool) -> bool:
        """Whether the upstream can continue from that response."""


@dataclass(slots=True)
class LaneMemory:
    """A WebSocket lane's latest response. Nothing else may have it, so it lives as long as the lane."""

    latest: str = ""
    chain: Chain | None = None
    neighbours: "list[LaneMemory]" = field(default_factory=list)  # all the lanes of its connection


class SocketTurn(NamedTuple):
    """What a request has besides its body, if it came over a WebSocket."""

    transport: LaneTransport
    memory: LaneMemory
    queued: Sequence[Item] = ()  # steering input that the upstream puts ahead of this request's
    is_under_way: bool = False  # the upstream began this response by itself, so there is nothing to rewrite


class Links:
    """Writes links. A response that isn't stored upstream isn't stored here, and lives only in its lane."""

    def __init__(self, store: AsyncStore, chains: Chains, background: Background, seals: Seals) -> None:
        self._store, self._chains, self._background, self._seals = store, chains, background, seals

    def chain(
        self, prompt: Prompt, reply: ResponsesReply, output: list[Item], unsent: list[Item], *, on_socket: bool
    ) -> Chain:
        request, outcome = prompt.request, reply.outcome
        is_own = any(map(is_sealed, output)) or not outcome.status
        before = _without_uploads(request.history, len(request.body.added)) if on_socket else request.history
        chain = Chain(self._seals, before, output, "" if is_own else outcome.id, prompt.view.checkpoint_id, unsent)
        is_stored, chain.rules = of_responses(request.envelope).stored, rules_hash(prompt)
        return replace(chain, is_stored=is_stored, conversation=request.conversation.record.id, is_cached=True)

    async def keep(
        self, request: Request, reply: ResponsesReply, chain: Chain, notes: LinkNotes
    ) -> tuple[Link, list[Record]]:
        """Returns the link, and the records that go with it."""
        state, redact, rounds = request.conversation, request.redact, reply.rounds
        shown_id, is_archived = rounds.id or reply.outcome.id, request.settings.archive
        if is_archived:  # the store can bring the response before it back
            self._chains.recent.pop((request.account, state.answer_id), None)
        if reply.outcome.pending:
            self._background.expect(request.account, shown_id)
        else:
            state.answer_id = shown_id
            self._chains.remember(request.account, shown_id, chain)
        notes = replace(notes, model=redact(request.model), is_archived=is_archived, is_pending=reply.outcome.pending)
        if rounds.hidden_tool or rounds.echoes or rounds.earlier:
            notes = replace(
                notes, rounds=rounds.dump([redact.for_store(ResponsesItem.of(each)).value for each in rounds.earlier])
            )
        segment, segments = await archive(request, self._store) if is_archived else ("", [])
        preamble, output = (request.history.preamble, chain.output) if is_archived else ([], [])
        link = Link(
            id=shown_id,
            **request.owner,
            created_at=time.time(),
            upstream_id=chain.upstream_id,
            checkpoint=chain.checkpoint,
            segment=segment,
            preamble=redact.stored(preamble),
            output=redact.stored(output),
            owed=redact.stored(chain.unsent),
            notes=replace(notes, is_partial=chain.is_partial, may_return=chain.may_return, rules=chain.rules).dump(),
        )
        return link, [
            *segments,
            link,
            *(OutputItem(item.id, **request.owner, link=shown_id) for item in output if item.id),
        ]


def rules_hash(prompt: Prompt) -> str:
    return digest(prompt.rules.encode(errors="replace")).hex() if prompt.rules else ""


def _without_uploads(history: History, added: int) -> History:
    start = max(len(history) - added, 0)
    kept = list(map(without_uploads, history.items[start:]))
    if kept == history.items[start:]:
        return history
    return history.emptied().extended(history.preamble + history.items[:start] + kept)
