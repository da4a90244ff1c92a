"""An API that costs next to nothing: it drains a request, never parses it, and answers with a tool call.

Headers of the client's steer it: `x-bench-events` (deltas in the answer), `x-bench-hold` (leave the stream open),
`x-bench-recall` (call recall once, under this call id) and `x-bench-summary-ms` (how long a summary takes).
A response's id holds its context's size, for chains.
"""

import asyncio
import itertools
import re
import socket
import sys
from functools import partial

import orjson
import uvloop
from aiohttp import web

from benchmarks import whole_histories

BYTES_PER_TOKEN = 4
_TAIL_BYTES = 64_000
_PREVIOUS = re.compile(rb'"previous_response_id":"resp_(\d+)_')
_numbers = itertools.count()


def _output(headers, tail):
    number, recall = next(_numbers), headers.get("x-bench-recall")
    if "x-foldline-purpose" in headers:
        text = {"type": "output_text", "text": "The parts were read in order. Next: run the tests. " * 60}
        return {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [text]}
    call = {"type": "function_call", "id": f"fc_{number}", "status": "completed"}
    if recall and recall.encode() not in tail:
        return call | {"call_id": recall, "name": "foldline_recall", "arguments": '{"query":"cache_size timeout"}'}
    return call | {"call_id": f"call_{number}", "name": "shell", "arguments": f'{{"command":"cat part_{number}.py"}}'}


def _events(headers, head, tail, size):
    size += int(previous[1]) if (previous := _PREVIOUS.search(head)) else 0
    item, tokens = _output(headers, tail), size // BYTES_PER_TOKEN
    response = {"id": f"resp_{size}_{next(_numbers)}", "object": "response", "model": "bench-model"}
    usage = {"input_tokens": tokens, "output_tokens": 20, "total_tokens": tokens + 20}
    delta = {"type": "response.function_call_arguments.delta", "item_id": item["id"], "output_index": 0, "delta": "cat"}
    events = [
        {"type": "response.created", "response": response | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *[delta] * int(headers.get("x-bench-events", 4)),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {
            "type": "response.completed",
            "response": response | {"status": "completed", "output": [item], "usage": usage},
        },
    ]
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


async def _create(request):
    head, tail, size = b"", b"", 0
    while chunk := await request.content.readany():
        head, tail, size = head or chunk[:4_000], tail[-_TAIL_BYTES:] + chunk[-_TAIL_BYTES:], size + len(chunk)
    if "x-foldline-purpose" in request.headers:
        await asyncio.sleep(int(request.headers.get("x-bench-summary-ms", 0)) / 1_000)
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request)
    for event in _events(request.headers, head, tail, size):
        await stream.write(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event)))
        if "x-bench-hold" in request.headers and "delta" in event:
            await asyncio.sleep(600)
    return stream


async def _converse(request):
    near = web.WebSocketResponse(max_msg_size=0, compress=False)
    await near.prepare(request)
    async for message in near:
        data = message.data.encode()
        for event in _events(request.headers, data[:4_000], data[-_TAIL_BYTES:], len(data)):
            await near.send_str(orjson.dumps(event).decode())
    return near


async def _serve(port):
    application = web.Application()
    application.add_routes([web.post("/v1/responses", _create), web.get("/v1/responses", _converse)])
    for path in ("/v1/chat/completions", "/v1/messages"):
        application.router.add_post(path, partial(whole_histories.answer, bytes_per_token=BYTES_PER_TOKEN))
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, read_bufsize=1 << 22)
    await runner.setup()
    await web.SockSite(runner, socket.create_server(("127.0.0.1", port)), backlog=2_048).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
