"""What the fakes of Chat Completions and Messages share with each other, and what their clients share.

A fake judges the request in its own format, and then fills `call.items` and `call.settings` in Responses shape.
From there on the scripts, the window and the log are those of `FakeUpstream`. Items read from a request have no ids.
"""

import itertools
from dataclasses import dataclass, field

from aiohttp import web

from foldline.codec import jsonio
from foldline.simulator.rules import OverflowRefusal, Refusal
from foldline.simulator.server import Simulator, json_answer
from tests.support import dialects


def message(role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def messages(role, parts):
    """An item for each text among `parts`, with the media after it: one native message may hold several turns."""
    made = []
    for part in parts:
        if part["type"] == "input_text" or not made:
            made.append({"type": "message", "role": role, "content": []})
        made[-1]["content"].append(part)
    return made


def parts_of(content):
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def pieces(text):
    size = len(text) // 3 + 1
    return [text[at : at + size] for at in range(0, len(text), size)]


def without(value, *names):
    return {name: each for name, each in value.items() if name not in names}


def require(holds, complaint, **details):
    if not holds:
        raise Refusal(complaint, **{"param": "messages"} | details)


def objects(value):
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


@dataclass(eq=False, repr=False, slots=True)
class NativeApi:
    """One format's side of `FakeUpstream`.

    A subclass has `read`, `overflow`, `cache` and `render` for a request, `opening`, `events` and `failure` for its
    stream, and `error` and `sse` for the wire.
    """

    upstream: object
    fail_after: int | None = None  # streams end in an error, after the opening and this many more events

    def refuse(self, refusal):
        return json_answer(self.error(refusal), refusal.status)

    def understand(self, call):
        if self.upstream.most_bytes and len(call.raw) > self.upstream.most_bytes:
            raise dialects.too_many_bytes()
        require(call.body, "The request body is not a JSON object.", param=None)
        named = "deployment" in call.request.match_info or isinstance(call.body.get("model"), str)
        require(named, "model: Field required", param="model")
        given = call.body.get("messages")
        require(given and objects(given), "messages: at least one message is required")
        self.read(call)

    def admit(self, call):
        self.understand(call)
        try:
            self.upstream.fit(call)
        except OverflowRefusal as refusal:
            if self.upstream.overflow == "unlisted":
                raise
            raise self.overflow(call, self.upstream.windows.get(call.model, self.upstream.window)) from refusal
        self.cache(call)

    async def answer(self, call):
        try:
            self.admit(call)
        except OverflowRefusal as refusal:
            if not (call.streamed and self.upstream.overflow in dialects.IN_STREAM):
                raise
            call.refusal = refusal
        if not call.streamed:
            await self._complete(call)
            return json_answer(call.answer)
        stream = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        try:
            await stream.prepare(call.request)
            async for event in self._run(call):
                await stream.write(self.sse(event))
        except ConnectionError:
            call.cancelled = True
        return stream

    async def generate(self, call):
        return await self.upstream.generate(call)

    async def _complete(self, call):
        output = await self.generate(call)
        Simulator.complete(self.upstream, call, output)
        call.answer = self.render(call, output)

    async def _run(self, call):
        for event in self.opening(call):
            yield event
        try:
            if call.refusal:
                raise call.refusal
            await self._complete(call)
            for event in itertools.islice(self.events(call), self.fail_after):
                yield event
            if self.fail_after is not None:
                raise Refusal("Overloaded", code="overloaded", param=None, status=529)
        except Refusal as refusal:
            call.refusal = refusal
            yield self.failure(call, refusal)


@dataclass
class NativeReply:
    """An answer in another format, which reads like a plain Responses answer."""

    status: int
    headers: object
    raw: bytes = field(repr=False)
    body: dict = field(default_factory=dict)  # the native answer; of a stream, as put together
    chunks: list = field(default_factory=list, repr=False)  # the native stream
    response: dict = field(default_factory=dict)  # its id, output and usage, in Responses shape
    events = ()  # those are Responses events; the client has checked `chunks` already

    @property
    def output(self):
        return self.response.get("output", [])

    @property
    def error(self):
        return self.body.get("error")

    @property
    def ok(self):
        return self.status == 200 and not self.error and bool(self.response)

    @property
    def text(self):
        return "\n".join(item["content"][0]["text"] for item in self.output if item["type"] == "message")


def sse_frames(raw):
    """Each event's name, or None, with its data. Comments are passed over."""
    frames = []
    for frame in raw.replace(b"\r\n", b"\n").split(b"\n\n"):
        fields = dict(line.partition(b":")[::2] for line in frame.split(b"\n") if line and not line.startswith(b":"))
        if fields:
            data = fields[b"data"].strip()
            name = fields.get(b"event", b"").strip().decode() or None
            frames.append((name, "[DONE]" if data == b"[DONE]" else jsonio.loads(data)))
    return frames
