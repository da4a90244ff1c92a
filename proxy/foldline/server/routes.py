"""Route each request under the API's base: to the engine, to a WebSocket, or straight through."""

import asyncio
import re
from urllib.parse import unquote

import structlog
from aiohttp import web

from foldline.codec import jsonio
from foldline.context import clients
from foldline.engine.engine import Engine, own_fault, refuse
from foldline.engine.request_log import CLIENT_LEFT, cause_of
from foldline.engine.resolve import UnreadableError
from foldline.errors import ApiError
from foldline.formats.responses import endpoints, failures
from foldline.formats.responses.outcome import Outcome
from foldline.responses import background
from foldline.responses.chains import LinkNotes, response_path
from foldline.responses.websocket.connection import Connection
from foldline.server import passthrough, request_body
from foldline.server.http import HttpLine, HttpSink
from foldline.state.ports import Caller, Incoming
from foldline.store.records import Link
from foldline.upstream.client import HandshakeRefusedError
from foldline.upstream.headers import caller_of

log = structlog.get_logger()

_BASE = re.compile(f"^(?:/v1|{clients.CHATGPT_BASE})/+")
_SEPARATORS = re.compile(r"[/\\]+")


class Api:
    def __init__(self, engine: Engine, door: str) -> None:
        self._engine, self._services, self._door = engine, engine.services, door
        self._sockets: set[Connection] = set()
        self._told_of_chat = False

    async def handle(self, request: web.Request) -> web.StreamResponse:
        sink = HttpSink(request)
        try:
            return await self._route(request, sink)
        except ApiError as error:
            log.info("request", door=self._door, status=error.status, error=cause_of(error))
            await refuse(sink, error)
        except HandshakeRefusedError as refusal:
            log.info("request", door=self._door, status=refusal.status, error="websocket_refused")
            await sink.whole(refusal.status, refusal.headers, refusal.body)
        except ConnectionError:  # the client left
            return sink.response if sink.response is not None else web.Response(status=CLIENT_LEFT)
        except Exception as error:
            fault = own_fault(error)
            if sink.response is not None and sink.response.prepared:
                raise
            await refuse(sink, fault)
        return sink.answered

    async def drain(self) -> None:
        await asyncio.gather(*(connection.drain() for connection in self._sockets))

    async def _route(self, request: web.Request, sink: HttpSink) -> web.StreamResponse:
        path = _BASE.sub("", request.rel_url.raw_path)
        # As the upstream will read it, so that no spelling of a path slips past policy or out of the base.
        parts = [part for part in _SEPARATORS.split(unquote(path)) if part not in ("", ".")]
        if ".." in parts:
            raise ApiError(400, "invalid_path", "A path may not hold '..'.")
        endpoint, caller = "/".join(parts).lower(), caller_of(request.headers, request.rel_url.raw_query_string)
        upgrades = request.headers.get("upgrade", "").lower() == "websocket"
        if request.method == "POST" and endpoint in (endpoints.CREATE, endpoints.COMPACT):
            return await self._create(request, caller, endpoint, sink)
        if upgrades and endpoint == endpoints.CREATE:
            return await self._converse(request, caller)
        body = None
        if (upgrades or request.method == "POST") and endpoints.generates(endpoint):
            body = await self._admit(request, caller, endpoint)
        if upgrades:
            return await passthrough.tunnel(self._services.upstream, request, caller, path)
        if len(parts) > 1 and parts[0] in (endpoints.RESPONSES, endpoints.CONVERSATIONS):
            return await self._stored(request, caller, parts, path)
        return await passthrough.relay(self._services.upstream, request, caller, path, body)

    async def _create(self, request: web.Request, caller: Caller, endpoint: str, sink: HttpSink) -> web.StreamResponse:
        received, data = await request_body.read(request)
        line = HttpLine(self._services.upstream, caller, endpoint, received)
        try:
            await self._engine.respond(Incoming(self._door, caller, data, line, endpoint == endpoints.COMPACT), sink)
        except UnreadableError:
            await self._engine.admit_ungoverned(caller, "a body that isn't a JSON object in UTF-8")
            return await passthrough.relay(self._services.upstream, request, caller, endpoint, received)
        return sink.answered

    async def _converse(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        connection = Connection(self._engine, caller, "websocket" if self._door == "http" else self._door)
        self._sockets.add(connection)
        try:
            return await connection.serve(request)
        finally:
            self._sockets.discard(connection)

    async def _admit(self, request: web.Request, caller: Caller, endpoint: str) -> bytes | None:
        """Returns the body, if it had to be read because a rule may depend on its model."""
        body, model = None, request.query.get("model", "")
        if request.body_exists and any(rule.match.model for rule in self._services.policies.current.document.rules):
            body, data = await request_body.read(request)
            model = await asyncio.to_thread(endpoints.model_in, data)
        await self._engine.admit_ungoverned(caller, "this endpoint", model)
        if endpoint.endswith(endpoints.CHAT) and not self._told_of_chat:
            self._told_of_chat = True
            log.warning(
                "chat_completions_not_compacted",
                hint="Only the Responses API is compacted. To switch in LangChain, pass use_responses_api=True.",
            )
        return body

    async def _stored(self, request: web.Request, caller: Caller, parts: list[str], path: str) -> web.StreamResponse:
        """Requests about a stored response or conversation."""
        services, account = self._services, self._services.identify(caller).account
        link = await background.stored_link(services, account, parts[1]) if parts[0] == endpoints.RESPONSES else None
        if link and request.method != "DELETE":
            # Of a response in several rounds, the first has the client's input and the last the outcome.
            meant = background.round_ids(link)[0 if parts[-1] == endpoints.INPUT_ITEMS else -1]
            path = path if meant == link.id else "/".join([response_path(meant), *path.split("/")[2:]])
        if link and len(parts) == 2 and request.method == "GET" and not endpoints.streams(request.query):
            notes = LinkNotes.of(link)
            if notes.pending or notes.disguise:
                return await self._retrieve(caller, link, path)
        if request.method == "DELETE":
            return await self._delete(request, caller, parts, path, link)
        return await passthrough.relay(services.upstream, request, caller, path)

    async def _delete(
        self, request: web.Request, caller: Caller, parts: list[str], path: str, link: Link | None
    ) -> web.Response:
        """Foldline's copy is gone before the client hears that the upstream's is."""
        services, account = self._services, self._services.identify(caller).account
        upstream, ledger = services.upstream, services.ledger
        answer = await upstream.call("DELETE", upstream.url(path, caller.query), caller.headers, None, streams=False)
        try:
            body = await answer.read()
        finally:
            await answer.close()
        if answer.status < 300 or answer.status == 404:  # a retry finds it gone upstream
            await self._engine.flush()
            if parts[0] == endpoints.RESPONSES:
                root = await ledger.change(ledger.store.delete_response, account, parts[1])
                roots = None if root is None else [root]
            else:
                roots = await ledger.change(ledger.store.delete_upstream_conversation, account, parts[1])
            services.held.drop(account, parts[1])
            services.chains.drop(account, parts[1])
            if roots is None:
                raise ApiError(503, "store_unavailable", "Foldline's own copy could not be deleted. Try again.")
            self._engine.drop_lineages(set(roots))
            if link:
                await background.delete(services, caller, link)
        return web.Response(status=answer.status, headers=answer.headers, body=body)

    async def _retrieve(self, caller: Caller, link: Link, path: str) -> web.Response:
        upstream = self._services.upstream
        answer = await upstream.call("GET", upstream.url(path, caller.query), caller.headers, None, streams=False)
        try:
            body = await answer.read()
        finally:
            await answer.close()
        outcome = Outcome.of_body(answer.status, failures.load_answer(answer.status, body))
        await background.settle(self._services, caller, link, outcome)
        shown = background.as_shown(link, outcome)
        return web.Response(
            status=answer.status,
            headers=answer.headers,
            body=body if shown == outcome.response else jsonio.dumps(shown),
        )
