"""The strict fake API that tests run against: the shipped simulator, plus all that only tests need.

Every field of `FakeUpstream` is a switch that a test may set at any time (`tls` only before it starts).
Chat Completions and Messages have further switches, on `upstream.chat` and `upstream.messages`.
"""

import asyncio
import gzip
import inspect
import sys
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace

from aiohttp import WSMsgType, web

from foldline.codec import jsonio
from foldline.simulator import events, rules, shapes
from foldline.simulator.billing import text_of
from foldline.simulator.rules import OverflowRefusal, Refusal
from foldline.simulator.server import SimulatedCall, Simulator, json_answer, own_input, refusal_answer, scripted
from tests.support import dialects, items, state
from tests.support.chat.api import ChatApi
from tests.support.messages.api import MessagesApi
from tests.support.sockets import Connection

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MODEL = "test-model"
SUMMARY = "Progress so far: the parts were read one by one. Next: carry on with the task."
DONE = "[done]"
_PREFIXES = ("/v1", "/openai/v1", "/openai", "/api/v1")  # OpenAI, Azure's two, OpenRouter
_REFUSAL = web.ResponseKey("refusal", Refusal)
_DECODERS = {"gzip": gzip.decompress, "zstd": zstd.decompress}


@dataclass(eq=False, repr=False)
class FakeCall(SimulatedCall):
    connection: Connection | None = None  # set if it came as a WebSocket frame
    kept: state.Kept | None = None
    dropped: int = 0  # items lost to silent truncation
    api: ChatApi | MessagesApi | None = None  # None for Responses
    settings: dict | None = None  # the fields of `body` in Responses shape, as `items` is its history
    answer: dict | None = None  # in Chat or Messages; `response` has its output and usage in Responses shape
    # Only in Messages:
    written: int = 0  # tokens, to the cache
    thinks: bool = False
    dropped_thinking: list = field(default_factory=list)  # paths
    binding: object = None

    def __post_init__(self):
        if self.settings is None:
            self.settings = self.body

    @property
    def key(self):
        return self.headers.get("x-api-key") or super().key

    @property
    def model(self):
        return self.request.match_info.get("deployment") or super().model

    @property
    def tool_names(self):
        return SimulatedCall(self.request, self.raw, self.settings, self.purpose, self.items).tool_names

    @property
    def path(self):
        return self.request.path

    @property
    def streamed(self):
        return bool(self.connection or self.body.get("stream"))

    @property
    def lite(self):
        if self.connection:
            return dialects.LITE_MARK in (self.body.get("client_metadata") or {})
        return dialects.LITE_HEADER in self.headers

    @property
    def images(self):
        return dialects.images_in(self.items)

    @property
    def callable_tools(self):
        """Those of `tool_names` that `tool_choice` leaves. A script that ignores this is a server that does."""
        return dialects.chosen_tools(self.settings.get("tool_choice"), self.tool_names)

    @property
    def text_format(self):
        """The type of the format in force: the last update's, whatever the top-level `text` says."""
        holders = [self.settings, *(item for item in self.items if item.get("type") == "configuration_update")]
        formats = [(holder.get("text") or {}).get("format") for holder in holders]
        return next((each["type"] for each in reversed(formats) if each), "text")


def tool_loop(call):
    """The usual model: calls `shell` wherever that is offered, until the last item ends in DONE."""
    if "shell" not in call.callable_tools or text_of(call.items[-1:]).endswith(DONE):
        return "Done."
    return [items.reasoning(), items.function_call("shell", command=f"cat src/part_{call.tokens}.py")]


def error_answer(status, message="Injected fault.", code=None, headers=None):
    """For `intercept`: an error, which goes out in the shape of the API that was called."""
    refusal = Refusal(message, code=code, param=None, status=status)
    answer = refusal_answer(refusal)
    answer[_REFUSAL] = refusal
    answer.headers.update(headers or {})
    return answer


async def broken_stream(call, *later_events):
    """For `intercept`: a stream that opens, sends `later_events` and loses its connection."""
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(call.request)
    opening = call.api.opening(call) if call.api else [events.status_event("created", events.new_response(call.body))]
    for event in (*opening, *later_events):
        await stream.write((call.api or events).sse(event))
    call.request.transport.close()
    return stream


@dataclass(eq=False, repr=False)
class FakeUpstream(Simulator):
    # Scripts take a call and return a text, an item or a list of items. They may be async, or raise a Refusal.
    script: object = tool_loop
    summarise: object = lambda call: SUMMARY
    intercept: object = None  # sees each HTTP request's call first; returns (or awaits) an aiohttp answer, or None
    window: int | None = None  # for models not in `windows`
    windows: dict = field(default_factory=dict)
    shared_window: bool = False  # `max_output_tokens` counts against the window
    most_bytes: int | None = None  # in one body or frame
    most_images: int | None = None
    tokens_a_minute: int | None = None  # only a request that exceeds it alone is refused
    token_scale: float = 1.0  # another tokenizer
    families: dict = field(default_factory=dict)  # model -> who can read its compaction items
    dialect: str = "openai"  # one of dialects.DIALECTS
    overflow: str | None = None  # one of dialects.OVERFLOW_FORMS, "silent" or "unlisted"; default: the dialect's own
    bad_keys: set = field(default_factory=set)  # these get 401
    same_account: dict = field(default_factory=dict)  # key -> the key whose state it shares
    stores: bool = True  # responses, previous_response_id and references
    lists_input: bool = True  # GET /responses/{id}/input_items
    lists_whole_chain: bool = False  # there, the chain's earlier items too
    background: bool = True
    conversations: bool = True
    locks: int = 0  # this many of the next writes to a conversation find it locked
    tool_choices: tuple | None = None  # the kinds of `tool_choice` that it takes beside "auto"; default: all
    configuration_update: bool = True
    websocket: bool = True
    websocket_refusal: int = 426
    compact_endpoint: bool = True
    compaction_trigger: bool = True
    context_management: bool = True
    final_output: bool = True  # False: `response.completed` has an empty output, as on some upstreams
    tls: object = None  # from tls.loopback_tls

    def __post_init__(self):
        tls = self.tls
        super().__init__(self.script, self.summarise, self.window)
        self.tls = tls
        self.requests = []  # every HTTP request; `calls` has only those for a model, with WebSocket frames
        self.crashes = []  # exceptions in scripts, which the fixture raises
        self.loaded = set()  # the models that Ollama has in memory
        self.connections = []
        self.chat, self.messages = ChatApi(self), MessagesApi(self)
        self._accounts = defaultdict(state.Account)
        self._queued, self._followers, self._inline, self._jobs = deque(), {}, set(), {}

    async def __aexit__(self, *exception):
        for job in self._jobs.values():
            job.cancel()
        await self.close_sockets()
        await super().__aexit__(*exception)

    @property
    def turns(self):
        return [call for call in self.calls if call.purpose == "turn"]

    @property
    def summaries(self):
        return [call for call in self.calls if call.purpose == "summary"]

    @property
    def refusals(self):
        """All refused calls, overflows included."""
        return [call for call in self.calls if call.refusal]

    def queue(self, *outputs):
        """Outputs (or scripts) for the next turns, one each, ahead of `script`."""
        self._queued += outputs

    def learn(self, history):
        """Treat the model's items in a made-up history as its own, so that reasoning is tied to its followers."""
        self._followers |= items.followers_in(history)

    def account(self, key):
        return self._accounts[self.same_account.get(key, key)]

    async def close_sockets(self):
        for connection in self.connections:
            await connection.socket.close()

    # The model

    async def run(self, call):
        try:
            async for event in super().run(call):
                if event["type"] == "response.completed" and not self.final_output:
                    event["response"]["output"] = []
                yield event
        except OverflowRefusal as refusal:
            if not (call.streamed and self.overflow in dialects.IN_STREAM):
                raise
            call.refusal = refusal
            for event in dialects.overflow_events(self.overflow, events.new_response(call.body), refusal.error):
                yield event

    def context(self, call):
        body, given = call.body, own_input(call.body)
        if self.most_bytes and len(call.raw) > self.most_bytes:
            raise dialects.too_many_bytes()
        self._check_fields(body)
        if call.lite:
            dialects.check_lite(body)
        earlier = self._earlier(call)
        if not (given or earlier or body.get("generate") is False):
            raise Refusal("Missing required parameter: 'input'.", code="missing_required_parameter")
        stored = self.account(call.key).items
        context = rules.check_items(
            earlier + given, followers=self._followers, stored=stored, family=self._family(call)
        )
        self._check_kinds(call, {shapes.type_of(item) for item in context})
        dialects.check_dialect(self.dialect, body, context)
        dialects.check_images(context)
        offered = replace(call, items=context).tool_names
        dialects.check_tool_choice(body.get("tool_choice"), offered, self.tool_choices)
        # What lies before a compaction that `context_management` made is no longer read.
        start = max((at for at, item in enumerate(context) if item.get("id") in self._inline), default=0)
        return context[start:]

    def _check_fields(self, body):
        if body.get("prompt"):
            raise Refusal("Saved prompts are no longer supported.", code="saved_prompts_deprecated", param="prompt")
        if body.get("previous_response_id") and body.get("conversation"):
            message = "Mutually exclusive parameters: 'previous_response_id' and 'conversation'."
            raise Refusal(message, code="mutually_exclusive_parameters", param=None)
        if body.get("background_options") and (body.get("stream") or not body.get("background")):
            message = "'background_options' requires 'background' to be true, and no streaming."
            raise Refusal(message, code="invalid_value", param="background_options")
        switches = {"previous_response_id": self.stores or self.websocket, "conversation": self.conversations}
        switches |= {"background": self.background, "context_management": self.context_management}
        for name, supported in switches.items():
            if body.get(name) and not (supported and self.dialect == "openai"):
                raise Refusal(f"Unsupported parameter: '{name}'.", code="unsupported_parameter", param=name)

    def _check_kinds(self, call, kinds):
        if "compaction_trigger" in kinds and not (self.compaction_trigger and self.dialect == "openai"):
            raise Refusal("Invalid value: 'compaction_trigger'.", code="invalid_value")
        if "configuration_update" in kinds and not self.configuration_update:
            raise Refusal("Invalid value: 'configuration_update'.", code="invalid_value")
        automatic = call.body.get("truncation") == "auto" or call.body.get("context_management")
        if "configuration_update" in kinds and (automatic or call.path.endswith("/compact")):
            raise Refusal("Items of type 'configuration_update' can't be used with truncation or compaction.")

    def _earlier(self, call):
        account = self.account(call.key)
        if conversation := events.conversation_id(call.body):
            self._check_lock()
            return list(account.conversation(conversation))
        if not (previous := call.body.get("previous_response_id")):
            return []
        kept = (call.connection and call.connection.cached(previous)) or account.responses.get(str(previous))
        if not kept:
            message = f"Previous response with id '{previous}' not found."
            raise Refusal(message, code="previous_response_not_found", param="previous_response_id")
        return kept.history

    def _check_lock(self):
        if self.locks:
            self.locks -= 1
            raise dialects.conversation_locked()

    def _family(self, call):
        return self.families.get(call.model, shapes.DEFAULT_FAMILY)

    def compaction(self, call):
        return shapes.compaction(family=self._family(call))

    def _size(self, call):
        return round(self.meter.tokens(call.settings, call.items) * self.token_scale)

    def fit(self, call):
        self.loaded.add(call.model)
        call.tokens = self._size(call)
        if self.most_images and len(call.images) > self.most_images:
            raise dialects.too_many_images(self.most_images)
        if self.tokens_a_minute and call.tokens > self.tokens_a_minute:
            raise dialects.over_a_minutes_tokens(call.model, call.tokens, self.tokens_a_minute)
        if not (window := self.windows.get(call.model, self.window)):
            return
        room = window - (call.settings.get("max_output_tokens") or 0) * self.shared_window
        form = self.overflow or dialects.USUAL_OVERFLOW.get(self.dialect, self.dialect)
        while (form == "silent" or call.body.get("truncation") == "auto") and call.tokens > room and call.items[1:]:
            call.items, call.dropped = call.items[1:], call.dropped + 1
            call.tokens = self._size(call)
        if call.tokens > room:
            raise dialects.overflow(form, call.tokens, window)

    async def generate(self, call):
        if call.body.get("generate") is False:
            return []
        if call.items[-1].get("type") == "compaction_trigger":
            return await super().generate(call)
        try:
            return self._inline_compaction(call) + await self._scripted(call)
        except Refusal:
            raise
        except Exception as crash:
            self.crashes.append(crash)
            raise Refusal(f"The test's script failed: {crash!r}", code="server_error", status=500) from crash

    async def _scripted(self, call):
        if call.purpose == "summary" or not self._queued:
            return await super().generate(call)
        queued = self._queued.popleft()
        return await scripted(queued if callable(queued) else lambda _: queued, call)

    def _inline_compaction(self, call):
        thresholds = [rule.get("compact_threshold") or 0 for rule in call.settings.get("context_management") or []]
        if not thresholds or call.tokens < min(thresholds):
            return []
        made = self.compaction(call)
        self._inline.add(made["id"])
        return [made]

    def complete(self, call, output):
        super().complete(call, output)
        self.learn(output)
        account = self.account(call.key)
        split = max(len(call.items) - len(own_input(call.body)), 0)
        own = [item for item in call.items[split:] if item.get("type") != "compaction_trigger"]
        if conversation := events.conversation_id(call.body):
            account.conversation(conversation).extend(account.keep_items(own + output))
        stored = self.stores and self.dialect == "openai" and call.body.get("store") is not False
        if stored:
            own = account.keep_items(own + output)[: len(own)]
        call.kept = state.Kept(call.response, own, call.items[:split] + own)
        if stored:
            account.responses[call.response["id"]] = call.kept

    # HTTP

    def application(self):
        application = web.Application(client_max_size=1 << 30)
        routes = [
            ("POST", "/responses", self._respond),
            ("GET", "/responses", self._upgrade),
            ("POST", "/responses/compact", self._compact_endpoint),
            ("POST", "/responses/input_tokens", self._count),
            ("GET", "/responses/{id}", self._retrieve),
            ("DELETE", "/responses/{id}", self._delete_response),
            ("POST", "/responses/{id}/cancel", self._cancel),
            ("GET", "/responses/{id}/input_items", self._input_items),
            (
                "POST",
                "/conversations",
                lambda call: self._holder(call).create_conversation(call.body.get("items") or []),
            ),
            ("GET", "/conversations/{id}", lambda call: self._holder(call).describe_conversation(_named(call))),
            ("GET", "/conversations/{id}/items", self._conversation_items),
            ("POST", "/conversations/{id}/items", self._add_items),
            ("DELETE", "/conversations/{id}/items/{item}", self._delete_item),
            ("GET", "/models", self._models),
            ("GET", "/models/{id:.+}", self._model),
            ("POST", "/chat/completions", self._converse),
            ("POST", "/deployments/{deployment}/chat/completions", self._converse),
            ("POST", "/messages", self._converse),
            ("POST", "/messages/count_tokens", self._count_messages),
        ]
        routes = [(method, prefix + path, handler) for prefix in _PREFIXES for method, path, handler in routes]
        routes += [("GET", "/api/ps", self._running_models), ("POST", "/api/generate", self._load_model)]
        for method, path, handler in [*routes, ("*", "/{rest:.*}", _no_route)]:
            application.router.add_route(method, path, self._logged(handler))
        return application

    def _logged(self, handler):
        async def handle(request):
            raw = await request.read()
            decode = _DECODERS.get(request.headers.get("content-encoding", "").lower(), bytes)
            call = FakeCall(request, raw, jsonio.load_object(decode(raw)), _purpose(request), api=self._api(request))
            self.requests.append(call)
            if handler in (self._respond, self._compact_endpoint, self._converse):
                self.calls.append(call)
            try:
                return await self._handle(handler, call)
            except Refusal as refusal:
                call.refusal = refusal
                return call.api.refuse(refusal) if call.api else refusal_answer(refusal)
            except asyncio.CancelledError:
                call.cancelled = call.response.get("status") != "completed"
                raise

        return handle

    def _api(self, request):
        if request.path.endswith("/chat/completions"):
            return self.chat
        return self.messages if "/messages" in request.path or "anthropic-version" in request.headers else None

    async def _handle(self, handler, call):
        if self.intercept and (answer := await _settled(self.intercept(call))) is not None:
            if call.api and _REFUSAL in answer:
                answer.body = jsonio.dumps(call.api.error(answer[_REFUSAL]))
            return answer
        if call.key in self.bad_keys:
            raise Refusal("Incorrect API key provided.", code="invalid_api_key", param=None, status=401)
        answer = await _settled(handler(call))
        return answer if isinstance(answer, web.StreamResponse) else json_answer(answer)

    async def _respond(self, call):
        if call.streamed or not call.body.get("background"):
            return await self.answer(call)
        running = self.run(call)
        queued = (await anext(running))["response"] | {"status": "queued"}
        self.account(call.key).responses[queued["id"]] = state.Kept(call.response, [], call.items)
        self._jobs[queued["id"]] = asyncio.create_task(_finish(call, running))
        return queued

    def _converse(self, call):
        return call.api.answer(call)

    def _count_messages(self, call):
        call.api.understand(call)
        return {"input_tokens": self._size(call)}

    def _cancel(self, call):
        response = self._kept(call).response
        if response["status"] == "in_progress":
            self._jobs[response["id"]].cancel()
            response["status"] = "cancelled"
        return response

    async def _upgrade(self, call):
        if not (self.websocket and self.dialect == "openai"):
            raise Refusal("WebSocket mode is not supported.", param=None, status=self.websocket_refusal)
        socket = web.WebSocketResponse(max_msg_size=0, timeout=1)
        await socket.prepare(call.request)
        self.connections.append(connection := Connection(self, socket))
        try:
            async for frame in socket:
                raw = frame.data.encode() if frame.type is WSMsgType.TEXT else b""
                self.calls.append(
                    FakeCall(call.request, raw, jsonio.load_object(raw), call.purpose, connection=connection)
                )
                connection.start(self.calls[-1])
        finally:
            connection.cancel()
        return socket

    def _compact_endpoint(self, call):
        _require(self.compact_endpoint and self.dialect == "openai", call)
        return self.answer(call)

    def _count(self, call):
        call.items = self.context(call)
        return {"object": "response.input_tokens", "input_tokens": self._size(call)}

    def _kept(self, call):
        return self.account(call.key).response(_named(call))

    def _retrieve(self, call):
        _refuse_encrypted_reasoning(call)
        return self._kept(call).response

    def _delete_response(self, call):
        del self.account(call.key).responses[self._kept(call).response["id"]]
        return {"id": _named(call), "object": "response.deleted", "deleted": True}

    def _input_items(self, call):
        _require(self.lists_input, call)
        _refuse_encrypted_reasoning(call)
        kept = self._kept(call)
        return state.page(kept.context if self.lists_whole_chain else kept.own_input, call.request.query)

    def _holder(self, call):
        _require(self.conversations and self.dialect == "openai", call)
        return self.account(call.key)

    def _conversation_items(self, call):
        return state.page(self._holder(call).conversation(_named(call)), call.request.query)

    def _add_items(self, call):
        self._check_lock()
        added = self._holder(call).add_to_conversation(_named(call), call.body["items"])
        return state.listing(added, call.request.query)

    def _delete_item(self, call):
        return self._holder(call).delete_from_conversation(_named(call), call.request.match_info["item"])

    def _models(self, call):
        windows = self.windows or {MODEL: self.window}
        return {"object": "list", "data": [dialects.model_entry(self.dialect, *entry) for entry in windows.items()]}

    def _model(self, call):
        model, windows = _named(call), self.windows or {MODEL: self.window}
        if model not in windows:
            raise Refusal(f"The model '{model}' does not exist.", code="model_not_found", param="model", status=404)
        if call.api:
            return call.api.describe(model, windows[model])
        return dialects.model_entry(self.dialect, model, windows[model])

    def _running_models(self, call):
        _require(self.dialect == "ollama", call)
        sizes = {dialects.tagged(name): self.windows.get(name, self.window) for name in self.loaded}
        return {"models": [{"name": name, "model": name, "context_length": size} for name, size in sizes.items()]}

    def _load_model(self, call):
        _require(self.dialect == "ollama", call)
        self.loaded.add(call.model)
        return {"model": call.model, "response": "", "done": True, "done_reason": "load"}


def _purpose(request):
    return request.headers.get("x-foldline-purpose", "turn")


def _named(call):
    return call.request.match_info["id"]


def _no_route(call):
    raise Refusal(f"Invalid URL ({call.request.method} {call.path})", param=None, status=404)


def _require(supported, call):
    if not supported:
        _no_route(call)


def _refuse_encrypted_reasoning(call):
    """As users of the live API report it."""
    if "reasoning.encrypted_content" in state.included(call.request.query):
        raise Refusal("Encrypted content cannot be requested for persisted responses.", param="include")


async def _settled(value):
    return await value if inspect.isawaitable(value) else value


async def _finish(call, running):
    async for event in running:
        if event["type"] == "response.failed":
            call.response |= event["response"]
