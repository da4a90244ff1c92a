"""The simulated API's server: responses, plain or streamed, written by a script, and the provider's compaction.

A request is admitted (resolved, judged, counted) before its first event, and its script runs after the opening
events, as a model would. Every call is logged, refused or not.
"""

import asyncio
import inspect
import itertools
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

from aiohttp import web

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.simulator import events, rules, shapes
from foldline.simulator.billing import Meter, item_tokens, text_of
from foldline.simulator.rules import Refusal

_NOT_FOR_COMPACT = frozenset({"stream", "store", "include", "tool_choice", "conversation"})


@dataclass(eq=False, repr=False)
class SimulatedCall:
    """One request, and what came of it."""

    request: web.Request
    raw: bytes  # as it arrived
    body: Json  # empty unless it was a JSON object
    purpose: str
    items: list[Json] = field(default_factory=list)  # all that the model was given
    tokens: int = 0
    cached: int = 0
    response: Json = field(default_factory=dict)
    refusal: Refusal | None = None
    cancelled: bool = False

    def __repr__(self) -> str:
        return f"SimulatedCall({self.purpose}, {self.request.path}, {self.tokens} tokens, refusal={self.refusal!r})"

    @property
    def headers(self) -> Mapping[str, str]:
        return self.request.headers

    @property
    def key(self) -> str:
        return self.headers.get("api-key") or self.headers.get("authorization", "").removeprefix("Bearer ")

    @property
    def model(self) -> str:
        return str(self.body.get("model"))

    @property
    def text(self) -> str:
        return text_of(self.items)

    @property
    def tool_names(self) -> list[str]:
        holders = [self.body, *(item for item in self.items if item.get("type") == "additional_tools")]
        return [tool.get("name") or tool.get("type") for holder in holders for tool in holder.get("tools") or []]


Output = str | Json | list[Json]  # a text stands for one assistant message
Script = Callable[[SimulatedCall], Output | Awaitable[Output]]


def json_answer(value: object, status: int = 200) -> web.Response:
    return web.Response(body=jsonio.dumps(value), status=status, content_type="application/json")


def refusal_answer(refusal: Refusal) -> web.Response:
    return json_answer({"error": refusal.error}, refusal.status)


class Simulator:
    """A Responses API on loopback that serves inside `async with`.

    `script` answers turns and `summarise` answers summary requests. Either may raise Refusal.
    """

    def __init__(self, script: Script, summarise: Script, window: int | None = None) -> None:
        self.script, self.summarise, self.window = script, summarise, window
        self.calls: list[SimulatedCall] = []
        self.meter = Meter()
        self.tls: ssl.SSLContext | None = None

    async def __aenter__(self) -> Self:
        self._runner = web.AppRunner(
            self.application(), access_log=None, handler_cancellation=True, auto_decompress=False, shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self.tls).start()
        self.port: int = self._runner.addresses[0][1]
        self.origin = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/v1"
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._runner.cleanup()

    def application(self) -> web.Application:
        application = web.Application(client_max_size=1 << 30)
        application.router.add_post("/v1/responses", self._create)
        application.router.add_post("/v1/responses/compact", self._create)
        return application

    async def _create(self, request: web.Request) -> web.StreamResponse:
        raw = await request.read()
        call = SimulatedCall(request, raw, jsonio.load_object(raw), request.headers.get("x-foldline-purpose", "turn"))
        self.calls.append(call)
        return await self.answer(call)

    async def answer(self, call: SimulatedCall) -> web.StreamResponse:
        try:
            if call.request.path.endswith("/compact"):
                self._compact(call)
            elif call.body.get("stream"):
                return await self._stream(call)
            else:
                async for _ in self.run(call):
                    pass
        except Refusal as refusal:
            call.refusal = refusal
        except asyncio.CancelledError:
            call.cancelled = call.response.get("status") != "completed"
            raise
        return refusal_answer(call.refusal) if call.refusal else json_answer(call.response)

    def _compact(self, call: SimulatedCall) -> None:
        if unknown := sorted(call.body.keys() & _NOT_FOR_COMPACT):
            raise Refusal(f"Unknown parameter: '{unknown[0]}'.", code="unknown_parameter", param=unknown[0])
        self.admit(call)
        made = self.compaction(call)
        said = [shapes.listed(item) for item in call.items if item.get("role") == "user"]
        call.response = {"id": shapes.new_id("resp"), "object": "response.compaction", "created_at": int(time.time())}
        usage = events.usage(call.tokens, call.cached, item_tokens(made), 0)
        call.response |= {"output": [*said, made], "usage": usage}

    async def _stream(self, call: SimulatedCall) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        numbers = itertools.count()
        try:
            async for event in self.run(call):
                await stream.prepare(call.request)
                await stream.write(events.sse(event | {"sequence_number": next(numbers)}))
        except ConnectionError:
            call.cancelled = True
        return stream

    async def run(self, call: SimulatedCall) -> AsyncIterator[Json]:
        """The call's events. A request that isn't admitted raises its Refusal before the first."""
        self.admit(call)
        call.response = call.response or events.new_response(call.body)
        yield events.status_event("created", call.response)
        yield events.status_event("in_progress", call.response)
        try:
            output = await self.generate(call)
        except Refusal as refusal:
            call.refusal = refusal
            for event in events.failure_events(call.response, refusal.error):
                yield event
            return
        for index, item in enumerate(output):
            for event in events.item_events(index, item):
                yield event
        self.complete(call, output)
        yield events.status_event("completed", call.response)

    def admit(self, call: SimulatedCall) -> None:
        if not call.body:
            raise Refusal("We could not parse the JSON body of your request.", code="invalid_json", param=None)
        if not isinstance(call.body.get("model"), str):
            raise Refusal("Missing required parameter: 'model'.", code="missing_required_parameter", param="model")
        call.items = self.context(call)
        self.fit(call)
        call.cached = min(self.meter.cached(call.key, call.body, call.items), call.tokens)

    def context(self, call: SimulatedCall) -> list[Json]:
        """What the model is given, once it is found valid."""
        return rules.check_items(own_input(call.body))

    def fit(self, call: SimulatedCall) -> None:
        call.tokens = self.meter.tokens(call.body, call.items)
        if self.window and call.tokens > self.window:
            raise rules.overflow()

    def compaction(self, call: SimulatedCall) -> Json:
        return shapes.compaction()

    async def generate(self, call: SimulatedCall) -> list[Json]:
        if call.items and call.items[-1].get("type") == "compaction_trigger":
            return [self.compaction(call)]
        return await scripted(self.summarise if call.purpose == "summary" else self.script, call)

    def complete(self, call: SimulatedCall, output: list[Json]) -> None:
        sizes = [item_tokens(item) for item in output]
        reasoning = sum(size for size, item in zip(sizes, output, strict=True) if item["type"] == "reasoning")
        usage = events.usage(call.tokens, call.cached, sum(sizes), reasoning)
        call.response |= {"status": "completed", "output": output, "usage": usage}


def own_input(body: Json) -> list[Json]:
    given = body.get("input") or []
    if not isinstance(given, str | list):
        raise Refusal("Invalid type for 'input': expected a string or an array of input items.", code="invalid_type")
    return [shapes.user(given)] if isinstance(given, str) else given


async def scripted(script: Script, call: SimulatedCall) -> list[Json]:
    pending = script(call)
    output = await pending if inspect.isawaitable(pending) else pending
    if isinstance(output, str):
        return [shapes.assistant(output)]
    return [output] if isinstance(output, dict) else output
