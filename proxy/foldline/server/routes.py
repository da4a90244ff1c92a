"""Route each request under the API's base: to the engine, to a WebSocket, or straight through."""

import asyncio
from functools import partial

import structlog
from aiohttp import web

from foldline import logs
from foldline.context.body_reader import Body
from foldline.engine.engine import Engine, own_fault, refuse
from foldline.engine.ports import Incoming, LoadedHistory
from foldline.engine.request_log import CLIENT_LEFT
from foldline.engine.whole_history import WholeHistory
from foldline.errors import ApiError, UnreadableError
from foldline.formats.messages.format import MESSAGES
from foldline.formats.protocols import Format
from foldline.formats.responses import endpoints
from foldline.formats.responses.format import RESPONSES
from foldline.messages.api import COUNT_TOKENS, MessagesApi
from foldline.policy import PolicySource, Settings
from foldline.responses.api import ResponsesApi
from foldline.responses.websocket.connection import Connection
from foldline.server import passthrough, request_body
from foldline.server.addresses import Address, address_of, speaks_anthropic
from foldline.server.http import HttpSink, HttpTransport
from foldline.upstream.caller import Caller
from foldline.upstream.client import HandshakeRefusedError
from foldline.upstream.router import Router

log = structlog.get_logger()


class Routes:
    """Handles every path under the API's base. Whatever fails, the client gets an error in the API's shape."""

    def __init__(
        self, engine: Engine, responses: ResponsesApi, router: Router, policies: PolicySource, door: str
    ) -> None:
        self._engine, self._responses, self._router = engine, responses, router
        self._policies, self._door = policies, door
        self._messages = MessagesApi(engine, door)
        self._sockets: set[Connection] = set()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        sink = HttpSink(request)
        logs.begin_request()
        try:
            return await self._route(request, sink)
        except ApiError as error:
            log.info("request", door=self._door, status=error.status, error=error.for_log)
            await refuse(sink, _error_format(request), error)
        except HandshakeRefusedError as refusal:
            log.info("request", door=self._door, status=refusal.status, error="websocket_refused")
            await sink.whole(refusal.status, refusal.headers, refusal.body)
        except ConnectionError:  # the client left
            return sink.response if sink.response is not None else web.Response(status=CLIENT_LEFT)
        except Exception as error:
            fault = own_fault(error)
            if sink.response is not None and sink.response.prepared:
                raise
            await refuse(sink, _error_format(request), fault)
        return sink.answered

    async def drain(self) -> None:
        await asyncio.gather(*(connection.drain() for connection in self._sockets))

    async def _route(self, request: web.Request, sink: HttpSink) -> web.StreamResponse:
        address = address_of(request.rel_url.raw_path, request.headers, self._router)
        upstream, path, parts, endpoint = address
        caller = Caller.of(upstream, request.headers, request.rel_url.raw_query_string)
        upgrades = request.headers.get("upgrade", "").lower() == "websocket"
        if request.method == "POST" and (format := RESPONSES if endpoint == endpoints.COMPACT else address.format):
            return await self._govern(request, caller, address, format, sink)
        if request.method == "POST" and endpoint == COUNT_TOKENS:
            return await self._count_tokens(request, caller, path, sink)
        if upgrades and endpoint == endpoints.CREATE:
            return await self._converse(request, caller)
        body = None
        if (upgrades or request.method == "POST") and endpoints.generates(endpoint):
            body = await self._admit(request, caller)
        if upgrades:
            return await passthrough.tunnel(request, caller, path)
        if len(parts) > 1 and parts[0] in (endpoints.RESPONSES, endpoints.CONVERSATIONS):
            served = await self._responses.stored.serve(
                request.method, caller, parts, path, streams=endpoints.streams(request.query)
            )
            if not isinstance(served, str):
                await sink.whole(*served)
                return sink.answered
            path = served
        return await passthrough.relay(request, caller, path, body)

    async def _govern(
        self, request: web.Request, caller: Caller, address: Address, format: Format, sink: HttpSink
    ) -> web.StreamResponse:
        received, data = await request_body.read(request)
        compacts = address.endpoint == endpoints.COMPACT
        is_usual = address.endpoint in (format.path, endpoints.COMPACT) and not address.path.startswith("/")
        path, caller = (
            (address.endpoint, caller) if is_usual else (address.path, caller._replace(endpoint=address.path))
        )
        transport = HttpTransport(caller, path, received, may_stream=not compacts)

        async def whole_history(body: Body, account: str, settings: Settings) -> WholeHistory:
            return WholeHistory(LoadedHistory(body.history, can_rewrite=not body.envelope.is_delta), transport)

        try:
            if format is RESPONSES:
                await self._responses.respond(self._door, caller, data, transport, sink, compacts=compacts)
            elif format is MESSAGES:
                await self._messages.respond(caller, data, partial(HttpTransport, path=path, received=received), sink)
            else:
                await self._engine.respond(Incoming(self._door, format, caller, data, whole_history), sink)
        except UnreadableError:
            await self._engine.admit_ungoverned(caller, "a body that isn't a JSON object in UTF-8")
            return await passthrough.relay(request, caller, path, received)
        return sink.answered

    async def _count_tokens(
        self, request: web.Request, caller: Caller, path: str, sink: HttpSink
    ) -> web.StreamResponse:
        received, data = await request_body.read(request)
        connect = partial(HttpTransport, path=path, received=received, may_stream=False)
        try:
            await self._messages.count_tokens(caller, data, connect, sink)
        except UnreadableError:
            return await passthrough.relay(request, caller, path, received)
        return sink.answered

    async def _converse(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        connection = Connection(self._responses, caller, "websocket" if self._door == "http" else self._door)
        self._sockets.add(connection)
        try:
            return await connection.serve(request)
        finally:
            self._sockets.discard(connection)

    async def _admit(self, request: web.Request, caller: Caller) -> bytes | None:
        """Returns the body, if it had to be read because a rule may depend on its model."""
        body, model = None, request.query.get("model", "")
        if request.body_exists and any(rule.match.model for rule in self._policies.current.document.rules):
            body, data = await request_body.read(request)
            model = await asyncio.to_thread(endpoints.model_in, data)
        await self._engine.admit_ungoverned(caller, "this endpoint", model)
        return body


def _error_format(request: web.Request) -> Format:
    """OpenAI's two formats have one shape of error."""
    return MESSAGES if speaks_anthropic(request.path, request.headers) else RESPONSES
