"""The two endpoints of the Messages API that take a history."""

from contextlib import aclosing
from dataclasses import replace

from foldline import logs
from foldline.context.body_reader import Body
from foldline.engine.engine import Engine
from foldline.engine.ports import HistorySource, Incoming, Sink
from foldline.engine.retry import without_stale_reasoning
from foldline.errors import UnreadableError
from foldline.formats.messages.format import MESSAGES
from foldline.messages.history import Connect, MessagesHistory
from foldline.policy import Settings
from foldline.state.conversations import ConversationState, tenant_of
from foldline.state.prompt import Prompt
from foldline.state.request import Request
from foldline.upstream.caller import Caller
from foldline.upstream.headers import Headers

COUNT_TOKENS = "messages/count_tokens"


class MessagesApi:
    """Both methods raise UnreadableError if the request can only be passed on as it is."""

    def __init__(self, engine: Engine, door: str) -> None:
        self._engine, self._door = engine, door

    async def respond(self, caller: Caller, data: bytes, connect: Connect, sink: Sink) -> None:
        await self._engine.respond(self._incoming(caller, data, connect), sink)

    async def count_tokens(self, caller: Caller, data: bytes, connect: Connect, sink: Sink) -> None:
        """The upstream counts the history under its latest checkpoint. Nothing is compacted, and nothing is kept."""
        engine = self._engine
        request, source = await engine.resolver.resolve(self._incoming(caller, data, connect), logs.begin_request())
        if request.settings.shadow or not request.can_rewrite:
            raise UnreadableError
        prompt = await engine.checkpoints.prompt_for(await self._as_its_user(request), None, is_counted=True)
        status, headers, body = await _count(prompt, source)
        if source.reply.outcome.rejects_reasoning and (cured := await without_stale_reasoning(prompt)):
            status, headers, body = await _count(cured, source)
        await sink.whole(status, headers, body)

    def _incoming(self, caller: Caller, data: bytes, connect: Connect) -> Incoming:
        async def open_source(body: Body, account: str, settings: Settings) -> HistorySource:
            return MessagesHistory(body, caller, connect, self._engine.compactor, self._engine.limits)

        return Incoming(self._door, MESSAGES, caller, data, open_source)

    async def _as_its_user(self, request: Request) -> Request:
        """This endpoint takes no `metadata`, so a named user's conversation looks like another tenant's fork of it."""
        record, store = request.conversation.record, self._engine.store
        is_fork = record.parent and request.conversation.is_new
        parent = await store.read(store.sync.conversation, record.parent) if is_fork else None
        if not (parent and (tenant := tenant_of(parent))) or tenant == request.tenant:
            return request
        return replace(request, tenant=tenant, conversation=ConversationState(parent, tenant))


async def _count(prompt: Prompt, source: HistorySource) -> tuple[int, Headers, bytes]:
    request = prompt.request
    changes = {**request.envelope.without_forgetting(request.settings.locks), **prompt.with_rules, **prompt.with_recall}
    outgoing = source.outgoing(prompt, changes)
    async with aclosing(await source.transport.send(request.envelope.body(*outgoing) if outgoing else None)) as answer:
        body = await answer.read()
    source.begin(hold=True)
    source.reply.take_body(answer.status, body)
    return answer.status, answer.headers, body
