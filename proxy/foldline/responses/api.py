"""The Responses API on top of the engine."""

from functools import partial

from foldline.context.body_reader import Body
from foldline.context.history import History
from foldline.engine.engine import Engine
from foldline.engine.ports import Incoming, LoadedHistory, Sink, Transport
from foldline.formats.responses import failures
from foldline.formats.responses.envelope import of_responses
from foldline.formats.responses.format import RESPONSES
from foldline.formats.responses.listings import reference_to
from foldline.policy import Settings
from foldline.responses.background import Background
from foldline.responses.chains import Chain, Chains
from foldline.responses.client_compaction import ClientCompaction
from foldline.responses.conversations import UpstreamConversations
from foldline.responses.history import Chained, InConversation, ResponsesHistory, SourceParts
from foldline.responses.links import Links, SocketTurn
from foldline.responses.sealed_items import Seals
from foldline.responses.stored import StoredResponses
from foldline.upstream.caller import Caller


class ResponsesApi:
    """Gives the engine each request with the source that its history comes from."""

    def __init__(self, engine: Engine, cache_bytes: int) -> None:
        self._engine, self._seals = engine, Seals(engine.store.sync.secret)
        self._chains = chains = Chains(engine.store, self._seals, cache_bytes // 4)
        self._conversations = conversations = UpstreamConversations(cache_bytes // 8)
        self._background = Background(engine.store, engine.resolver, conversations)
        self._links = Links(engine.store, chains, self._background, self._seals)
        self._compaction = ClientCompaction(engine, self._seals)
        self.stored = StoredResponses(engine, chains, conversations, self._background)
        engine.maintenance.on_clear += [chains.recent.clear, conversations.known.clear]
        engine.maintenance.on_drop += [chains.drop, conversations.drop]

    async def respond(
        self,
        door: str,
        caller: Caller,
        data: bytes,
        transport: Transport,
        sink: Sink,
        socket: SocketTurn | None = None,
        *,
        compacts: bool = False,
    ) -> None:
        """`compacts` is for a request to the compact endpoint."""
        open_source = partial(
            self._open_source, caller, SourceParts(transport, socket, self._links, self._compaction), compacts
        )
        await self._engine.respond(Incoming(door, RESPONSES, caller, data, open_source, self._seals.absorb), sink)

    async def _open_source(
        self, caller: Caller, parts: SourceParts, compacts: bool, body: Body, account: str, settings: Settings
    ) -> ResponsesHistory:
        envelope, socket = of_responses(body.envelope), parts.socket
        await self._chains.resolve_references(account, body.added)
        if settings.quota.is_set:
            await self._background.settle_finished(caller, account)
        warms_up = envelope.warms_up and socket is not None
        loaded = LoadedHistory(
            body.history,
            origin=body.history.expanded_from,
            can_rewrite=not (socket and socket.is_under_way),
            allows_recall=not (envelope.background or compacts),
            generates=not warms_up,
            reaches_upstream=not (warms_up and socket and not socket.transport.passes_ids),
            keeps_answer=envelope.stored or bool(socket or envelope.conversation),
            may_detach=envelope.background,
            look_up=partial(self._chains.resolve_references, items=body.added),
        )
        source = ResponsesHistory(loaded, parts)
        if envelope.conversation:
            listed = None if envelope.previous else await self._listed(caller, account, envelope.conversation)
            stand_in = History(account, RESPONSES).extended([reference_to(envelope.conversation)])
            loaded = self._continuing(loaded, stand_in if listed is None else listed, body, socket, listed is not None)
            source = InConversation(loaded, parts, self._conversations)
        elif envelope.previous:
            chain = await self._chain(caller, account, envelope.previous, socket)
            source = Chained(self._continuing(loaded, chain.history, body, socket, not chain.is_partial), parts, chain)
        if compacts or body.asks_compaction:
            streams = not compacts and (envelope.streams or socket is not None)
            source.compact_for_client = partial(self._compaction.answer, source, at_endpoint=compacts, streams=streams)
        return source

    def _continuing(
        self, loaded: LoadedHistory, before: History, body: Body, socket: SocketTurn | None, is_whole: bool
    ) -> LoadedHistory:
        """For a body that holds only what follows `before`."""
        envelope = of_responses(body.envelope)
        added = [*(socket.queued if socket else ()), *(body.added[:-1] if body.asks_compaction else body.added)]
        history, names = self._seals.absorb(before, added), [envelope.conversation or envelope.previous]
        return loaded._replace(
            history=history, origin=history.expanded_from, known_by=names, can_rewrite=loaded.can_rewrite and is_whole
        )

    async def _listed(self, caller: Caller, account: str, conversation: str) -> History | None:
        if unfinished := self._conversations.unfinished.get((account, conversation)):
            await self._background.link(caller, account, unfinished[0])
        return await self._conversations.history(caller, account, conversation)

    async def _chain(self, caller: Caller, account: str, previous: str, socket: SocketTurn | None) -> Chain:
        in_lanes = (lane.chain for lane in (socket.memory.neighbours if socket else ()) if lane.latest == previous)
        if chain := next(in_lanes, None) or self._chains.recent.get((account, previous)):
            return await self._chains.completed(caller, account, chain)
        chain = await self._chains.load(
            caller, account, previous, await self._background.link(caller, account, previous)
        )
        if chain.is_partial and socket and not socket.transport.passes_ids:
            raise failures.previous_not_found(previous)
        return chain
