"""Conversations whose client rewrites its last messages at each step, in each format, and the APIs that answer them."""

import random
import time

import orjson
from aiohttp import web

from benchmarks import histories
from benchmarks.client import BenchmarkError

_SCHEMA = {"type": "object", "properties": {}}
_FIELDS = {
    "responses": {"store": False, "tools": [{"type": "function", "name": "shell", "parameters": _SCHEMA}]},
    "chat": {"tools": [{"type": "function", "function": {"name": "shell", "parameters": _SCHEMA}}]},
    "messages": {"max_tokens": 4_000, "tools": [{"name": "shell", "input_schema": _SCHEMA}]},
}
_PATHS = {"responses": "responses", "chat": "chat/completions", "messages": "messages"}
_SUMMARY = "The parts were read in order. Next: run the tests. " * 60


def _step(format, rng, size):
    call_id, arguments = f"call_{rng.getrandbits(64):x}", {"command": f"cat src/part_{rng.randrange(10**6)}.py"}
    function, output = {"name": "shell", "arguments": orjson.dumps(arguments).decode()}, histories.code(rng, size)
    if format == "responses":
        call = {"type": "function_call", "call_id": call_id, **function}
        return [call, {"type": "function_call_output", "call_id": call_id, "output": output}]
    if format == "chat":
        call = {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        return [call, {"role": "tool", "tool_call_id": call_id, "content": output}]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": "shell", "input": arguments}]}
    return [call, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": output}]}]


def _encoded(messages):
    return b"," + orjson.dumps(messages)[1:-1]


class MovingTail:
    """Each request ends in what the next one lacks: a cache marker in Messages, and elsewhere a reminder."""

    def __init__(self, target, format, size):
        self._target, self._format, self._rng = target, format, random.Random(format)
        fields = orjson.dumps({"model": "bench-model", "stream": True} | _FIELDS[format])[:-1]
        key = b"input" if format == "responses" else b"messages"
        self._start = bytearray(b'%b,"%b":[{"role":"user","content":"Fix the failing test."}' % (fields, key))
        while len(self._start) < size:
            self._start += _encoded(_step(format, self._rng, 2_000))

    async def step(self):
        call, result = _step(self._format, self._rng, 200)
        if self._format == "messages":
            tail = [call, result | {"content": [result["content"][0] | {"cache_control": {"type": "ephemeral"}}]}]
        else:
            tail = [call, result, {"role": "system", "content": f"Reminder {self._rng.random()}: keep edits small."}]
        body, url = b"%b%b]}" % (self._start, _encoded(tail)), f"{self._target.url}/{_PATHS[self._format]}"
        started = time.perf_counter()
        async with self._target.session.post(url, data=memoryview(body)) as answer:
            await answer.read()
        elapsed = 1_000 * (time.perf_counter() - started)
        if answer.status != 200 or (self._target.is_foldline and "x-foldline-window" not in answer.headers):
            raise BenchmarkError(f"status {answer.status}, or the request passed Foldline's engine by")
        self._start += _encoded([call, result])
        return elapsed


def _chat_events(tokens, text):
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": "bench-model"}
    yield chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": text}}]}
    usage = {"prompt_tokens": tokens, "completion_tokens": 20}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage}


def _messages_events(tokens, text):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "bench-model", "content": []}
    yield {"type": "message_start", "message": message | {"usage": {"input_tokens": tokens, "output_tokens": 1}}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 20}}
    yield {"type": "message_stop"}


async def answer(request, bytes_per_token):
    """For Chat Completions and Messages."""
    size, is_chat = 0, request.path.endswith("completions")
    while chunk := await request.content.readany():
        size += len(chunk)
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request)
    text = _SUMMARY if "x-foldline-purpose" in request.headers else "Reading on."
    for event in (_chat_events if is_chat else _messages_events)(size // bytes_per_token, text):
        name = b"" if is_chat else b"event: %b\n" % event["type"].encode()
        await stream.write(b"%bdata: %b\n\n" % (name, orjson.dumps(event)))
    await stream.write(b"data: [DONE]\n\n" if is_chat else b"")
    return stream
