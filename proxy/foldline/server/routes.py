"""Route each request under the API's base: to the engine, to a WebSocket, or straight through."""

import asyncio
import re
from urllib.parse import unquote

import structlog
from aiohttp import web

from foldline import logs
from foldline.context import clients
from foldline.engine.engine import Engine, own_fault, refuse
from foldline.engine.request_log import CLIENT_LEFT
from foldline.errors import ApiError, UnreadableError
from foldline.formats.responses import endpoints
from foldline.formats.responses.format import RESPONSES
from foldline.policy import PolicySource
from foldline.responses.api import ResponsesApi
from foldline.responses.websocket.connection import Connection
from foldline.server import passthrough, request_body
from foldline.server.http import HttpSink, HttpTransport
from foldline.upstream.caller import Caller
from foldline.upstream.client import HandshakeRefusedError, Upstream

log = structlog.get_logger()

_BASE = re.compile(f"^(?:/v1|{clients.CHATGPT_BASE})/+")
_SEPARATORS = re.compile(r"[/\\]+")


class Routes:
    """Handles every path under the API's base. Whatever fails, the client gets an error in the API's shape."""

    def __init__(
        self, engine: Engine, responses: ResponsesApi, upstream: Upstream, policies: PolicySource, door: str
    ) -> None:
        self._engine, self._responses, self._upstream, self._policies, self._door = (
            engine,
            responses,
            upstream,
            policies,
            door,
        )
        self._sockets: set[Connection] = set()
        self._told_of_chat = False

    async def handle(self, request: web.Request) -> web.StreamResponse:
        sink = HttpSink(request)
        logs.begin_request()
        try:
            return await self._route(request, sink)
        except ApiError as error:
            log.info("request", door=self._door, status=error.status, error=error.for_log)
            await refuse(sink, RESPONSES, error)
        except HandshakeRefusedError as refusal:
            log.info("request", door=self._door, status=refusal.status, error="websocket_refused")
            await sink.whole(refusal.status, refusal.headers, refusal.body)
        except ConnectionError:  # the client left
            return sink.response if sink.response is not None else web.Response(status=CLIENT_LEFT)
        except Exception as error:
            fault = own_fault(error)
            if sink.response is not None and sink.response.prepared:
                raise
            await refuse(sink, RESPONSES, fault)
        return sink.answered

    async def drain(self) -> None:
        await asyncio.gather(*(connection.drain() for connection in self._sockets))

    async def _route(self, request: web.Request, sink: HttpSink) -> web.StreamResponse:
        path = _BASE.sub("", request.rel_url.raw_path)
        # As the upstream will read it, so that no spelling of a path slips past policy or out of the base.
        parts = [part for part in _SEPARATORS.split(unquote(path)) if part not in ("", ".")]
        if ".." in parts:
            raise ApiError(400, "invalid_path", "A path may not hold '..'.")
        endpoint = "/".join(parts).lower()
        caller = Caller.of(self._upstream, request.headers, request.rel_url.raw_query_string)
        upgrades = request.headers.get("upgrade", "").lower() == "websocket"
        if request.method == "POST" and endpoint in (endpoints.CREATE, endpoints.COMPACT):
            return await self._create(request, caller, endpoint, sink)
        if upgrades and endpoint == endpoints.CREATE:
            return await self._converse(request, caller)
        body = None
        if (upgrades or request.method == "POST") and endpoints.generates(endpoint):
            body = await self._admit(request, caller, endpoint)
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

    async def _create(self, request: web.Request, caller: Caller, endpoint: str, sink: HttpSink) -> web.StreamResponse:
        received, data = await request_body.read(request)
        compacts = endpoint == endpoints.COMPACT
        transport = HttpTransport(caller, endpoint, received, may_stream=not compacts)
        try:
            await self._responses.respond(self._door, caller, data, transport, sink, compacts=compacts)
        except UnreadableError:
            await self._engine.admit_ungoverned(caller, "a body that isn't a JSON object in UTF-8")
            return await passthrough.relay(request, caller, endpoint, received)
        return sink.answered

    async def _converse(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        connection = Connection(self._responses, caller, "websocket" if self._door == "http" else self._door)
        self._sockets.add(connection)
        try:
            return await connection.serve(request)
        finally:
            self._sockets.discard(connection)

    async def _admit(self, request: web.Request, caller: Caller, endpoint: str) -> bytes | None:
        """Returns the body, if it had to be read because a rule may depend on its model."""
        body, model = None, request.query.get("model", "")
        if request.body_exists and any(rule.match.model for rule in self._policies.current.document.rules):
            body, data = await request_body.read(request)
            model = await asyncio.to_thread(endpoints.model_in, data)
        await self._engine.admit_ungoverned(caller, "this endpoint", model)
        if endpoint.endswith(endpoints.CHAT) and not self._told_of_chat:
            self._told_of_chat = True
            hint = "Only the Responses API is compacted. To switch in LangChain, pass use_responses_api=True."
            log.warning("chat_completions_not_compacted", hint=hint)
        return body
