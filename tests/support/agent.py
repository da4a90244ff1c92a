"""A scripted client that holds one conversation over any transport, and knows nothing of Foldline.

Its history, its fields and its replies' output are in Responses shape, whichever format goes over the wire.
"""

from dataclasses import dataclass, field

import aiohttp

from foldline.codec import jsonio
from tests.support import items
from tests.support.chat.client import ChatClient
from tests.support.messages.client import MessagesClient
from tests.support.native import NativeReply, sse_frames
from tests.support.upstream import DONE, MODEL

TRANSPORTS = ("history", "history_plain", "chain", "conversation", "websocket")
NATIVE_TRANSPORTS = {
    "chat": ChatClient,
    "chat_plain": ChatClient,
    "chat_strict": lambda: ChatClient(strict=True),
    "messages": MessagesClient,
    "messages_plain": MessagesClient,
}
TASK = "Fix the failing test. Never edit the vendor folder."
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "error")


@dataclass
class Reply:
    status: int
    headers: object
    body: dict = field(default_factory=dict)  # of a plain answer
    events: list = field(default_factory=list)
    raw: bytes = field(default=b"", repr=False)

    @property
    def response(self):
        return self.events[-1].get("response", {}) if self.events else self.body

    @property
    def output(self):
        done = [event["item"] for event in self.events if event["type"] == "response.output_item.done"]
        return done if self.events else self.body.get("output", [])

    @property
    def error(self):
        errors = [event.get("error", event) for event in self.events if event["type"] == "error"]
        return errors[0] if errors else self.response.get("error")

    @property
    def ok(self):
        return self.status == 200 and not self.error and self.response.get("status") == "completed"

    @property
    def text(self):
        return items.text_of([item for item in self.output if item["type"] == "message"])


def parse_sse(data):
    lines = [line for line in data.splitlines() if line.startswith(b"data:")]
    return [jsonio.loads(line[5:]) for line in lines if line != b"data: [DONE]"]


class Agent:
    """Use inside `async with`. `fields` go into each request body; `url`, `key` and `headers` may be changed.

    On Chat and Messages, `native` has that client's switches.
    """

    def __init__(self, url, transport="history", *, key="sk-test", seed=0, headers=None, **fields):
        self.native = None if transport in TRANSPORTS else NATIVE_TRANSPORTS[transport]()
        self.url, self.transport, self.key, self.seed, self.headers = url, transport, key, seed, headers or {}
        self.fields = {"model": MODEL, "instructions": "You are a careful engineer.", "tools": [items.SHELL]}
        self.fields |= {
            "store": transport in ("chain", "conversation"),
            "stream": not transport.endswith("_plain"),
        } | fields
        self.history, self.replies = [], []
        self.previous = self.conversation = self._socket = None

    async def __aenter__(self):
        self.session = aiohttp.ClientSession()
        return self

    async def __aexit__(self, *exception):
        await self.disconnect()
        await self.session.close()

    @property
    def open_calls(self):
        waiting = {}  # in order, because some servers repeat ids
        for item in self.history:
            if item.get("type") == "function_call":
                waiting[item["call_id"]] = item
            elif item.get("type") == "function_call_output":
                waiting.pop(item.get("call_id"), None)
        return list(waiting.values())

    async def step(self, tokens=300, *, output=None, **options):
        """Answer the open calls with `output`, or with seeded text of about `tokens`. With none open, give a task."""
        text = items.filler(tokens, f"{self.seed}/{len(self.history)}") if output is None else output
        return await self.send(*(self._outputs(text) or [items.user(TASK)]), **options)

    async def grow(self, steps, tokens=300):
        return [await self.step(tokens) for _ in range(steps)]

    async def ask(self, text, **options):
        """A new user message, after short answers to any open calls."""
        return await self.send(*self._outputs("ok"), items.user(text), **options)

    async def finish(self, **options):
        """Make the fake's usual model end its turn with a message."""
        return await self.step(output=DONE, **options)

    async def send(self, *new, check=True, headers=None, **fields):
        """One request that adds the items `new`. The history grows only if it succeeds, which `check` asserts."""
        body = self.fields | await self._context(list(new)) | fields
        if self.transport == "websocket":
            reply = await self._exchange(body, headers)
        else:
            reply = await self.post(body, headers)
        self.replies.append(reply)
        if reply.ok:
            self.history += [*new, *reply.output]
            self.previous = reply.response["id"]
        elif self.transport == "websocket":
            self.previous = None  # the failure evicted it
        assert reply.ok or not check, f"request {len(self.replies)} failed with {reply.status}: {reply.error}"
        return reply

    def written(self, body):
        """A Responses body as this client would send it."""
        if not self.native:
            return body
        return self.native.body({name: value for name, value in body.items() if name != "input"}, body["input"])

    async def post(self, body, headers=None):
        """A Responses body, sent over HTTP in this client's format. The history is left alone."""
        if not self.native:
            return await self.request("POST", "/responses", body, headers)
        return await self.post_native(self.written(body), headers)

    async def post_native(self, body, headers=None):
        """A Chat or Messages body, sent as it is. A malformed answer fails an assertion."""
        answer, raw = await self._fetch("POST", self.native.path, body, headers)
        reply = NativeReply(answer.status, answer.headers, raw)
        if answer.content_type == "text/event-stream":
            frames = sse_frames(raw)
            reply.chunks, reply.body = [chunk for _, chunk in frames], self.native.assemble(frames, body)
        else:
            reply.body = jsonio.load_object(raw)
        if reply.status == 200 and not reply.error:
            assert bool(reply.chunks) == bool(body.get("stream")), "it is a stream exactly if one was asked for"
            reply.response = self.native.read(reply.body)
        return reply

    async def request(self, method, path, body=None, headers=None):
        """Any HTTP request under the base URL. `body` is a JSON value, or bytes."""
        answer, raw = await self._fetch(method, path, body, headers)
        if answer.content_type == "text/event-stream":
            return Reply(answer.status, answer.headers, events=parse_sse(raw), raw=raw)
        return Reply(answer.status, answer.headers, jsonio.load_object(raw), raw=raw)

    async def disconnect(self):
        """Close the WebSocket. The next request opens another and sends the whole history."""
        if self._socket:
            await self._socket.close()
            self._socket = self.previous = None

    async def _fetch(self, method, path, body, headers):
        data = body if body is None or isinstance(body, bytes) else jsonio.dumps(body)
        headers = {"content-type": "application/json"} | self._headers(headers)
        async with self.session.request(method, self.url + path, data=data, headers=headers) as answer:
            return answer, await answer.read()

    def _headers(self, extra):
        own = self.native.headers(self.key) if self.native else {"authorization": f"Bearer {self.key}"}
        return own | self.headers | (extra or {})

    def _outputs(self, text):
        return [items.function_output(call, text) for call in self.open_calls]

    async def _context(self, new):
        if self.transport == "conversation":
            self.conversation = self.conversation or (await self.request("POST", "/conversations", {})).body["id"]
            return {"conversation": self.conversation, "input": new}
        if self.transport in ("chain", "websocket") and self.previous:
            return {"previous_response_id": self.previous, "input": new}
        return {"input": self.history + new}

    async def _exchange(self, body, headers):
        if not self._socket:
            url = f"{self.url}/responses"
            self._socket = await self.session.ws_connect(url, headers=self._headers(headers), max_msg_size=0)
        frame = {"type": "response.create"} | {name: value for name, value in body.items() if name != "stream"}
        await self._socket.send_str(jsonio.dumps(frame).decode())
        events = []
        while not events or events[-1]["type"] not in _ENDINGS:
            event = jsonio.loads((await self._socket.receive_str()).encode())
            if events or event["type"] != "response.failed":  # else it trails the last request's `error`
                events.append(event)
        return Reply(events[-1].get("status", 200), {}, events=events)
