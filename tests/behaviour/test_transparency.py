"""What needs no checkpoint passes as it is, in both directions."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web

from foldline.codec import jsonio
from tests.behaviour.helpers import STEP, checkpoint_in, conversation_of, until_compacted, window_of
from tests.support import items
from tests.support.proxies import eventually
from tests.support.upstream import MODEL, broken_stream, error_answer, zstd

ODD_BODY = (
    b'{ "future" : {"n": 1.0e2, "big": 123456789012345678901234567890},\n "input":[{"role":"user",'
    b'"content":"caf\\u00e9 \xe6\x97\xa5 \\ud83d"} , {"type":"from_the_future","x":null}], "model":"test-model" }\r\n'
)
ODD_STREAM = (
    b": hello\r\n\r\n"
    b'event: response.created\r\ndata: {"type": "response.created", "response": {"id": "resp_1"}}\r\n\r\n'
    b'data: {"type": "keepalive"}\n\n'
    b'data: {"type": "response.future", "n": 1.0e2, "text": "\xe6\x97\xa5\\ud83d"}\n\n: ping\n\n'
    b'data: {"type": "response.output_text.delta", "delta": "error"}\n\n'
    b'data: {"type": "response.completed",\n'
    b'data: "response": {"id": "resp_1", "status": "completed", "output": []}}\n\n'
    b"data: [DONE]\n\n"
)
ENCODERS = {"gzip": gzip.compress, "zstd": zstd.compress}


def body_of(history, **fields):
    return {"model": MODEL, "store": False, "input": history} | fields


def streaming(*chunks):
    async def answer(call):
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(call.request)
        for chunk in chunks:
            await (chunk.wait() if isinstance(chunk, asyncio.Event) else stream.write(chunk))
            await asyncio.sleep(0)
        return stream

    return answer


async def test_request_bytes_query_and_headers_arrive_unchanged(start, upstream):
    _, client = await start()
    headers = {"openai-beta": "x=1", "x-custom": "a, b", "cookie": "k=v", "idempotency-key": "7", "user-agent": "me/1"}
    reply = await client.request("POST", "/responses?api-version=1&q=a+b", ODD_BODY, headers)
    [call] = upstream.calls
    assert call.raw == ODD_BODY
    assert call.request.query_string == "api-version=1&q=a b"
    assert {name: call.headers[name] for name in headers} == headers
    assert call.key == client.key
    assert reply.raw == jsonio.dumps(call.response)
    assert (window_of(reply), bool(conversation_of(reply))) == ("0", True)


async def test_a_client_cannot_pass_its_turn_off_as_foldlines_own(start, upstream):
    _, client = await start()
    await client.step(headers={"x-foldline-purpose": "summary", "x-foldline-conversation": "mine"})
    assert not [name for name in upstream.calls[0].headers if name.lower().startswith("x-foldline")]


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("size", [1, 7, 10_000])
async def test_a_streams_bytes_arrive_unchanged_however_they_are_split(start, upstream, size, steps):
    upstream.intercept = streaming(*(ODD_STREAM[at : at + size] for at in range(0, len(ODD_STREAM), size)))
    _, client = await start()
    body = body_of(items.history(steps), stream=True)
    async with client.session.post(f"{client.url}/responses", json=body) as answer:
        assert await answer.read() == ODD_STREAM


async def test_events_are_relayed_as_they_come(start, upstream):
    first, mark, rest = ODD_STREAM.partition(b"\n\n: ping")
    upstream.intercept = streaming(first + mark[:2], seen := asyncio.Event(), mark[2:] + rest)
    _, client = await start()
    async with client.session.post(f"{client.url}/responses", json=body_of(items.history(2), stream=True)) as answer:
        assert await answer.content.readexactly(len(first)) == first
        seen.set()


@pytest.mark.parametrize("status", [200, 307, 400, 401, 404, 413, 429, 500, 503])
async def test_statuses_headers_and_bodies_come_back_intact(start, upstream, status):
    headers = [("retry-after", "3"), ("set-cookie", "a=1"), ("set-cookie", "b=2"), ("location", f"{upstream.url}/next")]
    page = b"<html>\xff not JSON</html>"
    upstream.intercept = lambda call: web.Response(status=status, body=page, content_type="text/html", headers=headers)
    _, client = await start()
    body = body_of(items.history(2))
    async with client.session.post(f"{client.url}/responses", json=body, allow_redirects=False) as answer:
        assert (answer.status, answer.content_type, await answer.read()) == (status, "text/html", page)
        assert [header for header in headers if header[1] in answer.headers.getall(header[0])] == headers
    assert len(upstream.turns) == 1 or status == 413  # which says that a smaller request is worth sending


async def test_a_stream_that_breaks_never_looks_complete(start, upstream):
    upstream.intercept = lambda call: broken_stream(call, {"type": "response.output_text.delta", "delta": "Hal"})
    _, client = await start()
    reply = await client.send(*items.history(2), check=False)
    assert reply.error["code"] == "upstream_disconnected"
    assert len(upstream.calls) == 1


@pytest.mark.parametrize("encoding", ENCODERS)
async def test_compressed_bodies_pass_as_they_are_and_are_compacted(start, upstream, encoding):
    _, client = await start()
    small, large = (ENCODERS[encoding](jsonio.dumps(body_of(items.history(steps, STEP)))) for steps in (2, 12))
    for data in (small, large):
        assert (await client.request("POST", "/responses", data, {"content-encoding": encoding})).ok
    assert upstream.turns[0].raw == small
    assert checkpoint_in(upstream.turns[1])
    assert len(upstream.summaries) == 2  # twelve steps don't fit one request


async def test_a_compressed_answer_is_readable(start, upstream):
    data = jsonio.dumps({"id": "resp_1", "status": "completed", "output": []})
    upstream.intercept = lambda call: web.Response(body=gzip.compress(data), headers={"content-encoding": "gzip"})
    _, client = await start("history_plain")
    assert (await client.step()).raw == data


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b'{"model": "test-model", "input": [{"role": "user"',
        b'{"model": "test-model", "input": "\xff"}',
        b'{"model": "test-model", "input": "hi", "top_p": NaN}',
        b'{"model": "test-model", "input": [1, null, "x", []]}',
        b'{"model": "test-model", "input": 7, "tools": 7, "text": 7, "conversation": 7, "context_management": null}',
        b'{"model": null, "input": [{"role": 7, "type": {}, "content": [7], "call_id": []}]}',
    ],
    ids=["empty", "array", "cut", "not_utf8", "nan", "scalars", "wrong_fields", "wrong_item"],
)
async def test_a_bad_body_is_the_upstreams_to_judge(start, upstream, data):
    upstream.intercept = lambda call: error_answer(400, "The upstream's own words.")
    _, client = await start()
    reply = await client.request("POST", "/responses", data)
    assert [call.raw for call in upstream.calls] == [data]
    assert (reply.status, reply.error["message"]) == (400, "The upstream's own words.")


async def test_lone_surrogates_and_huge_integers_survive_a_compaction_and_a_restart(start, upstream):
    huge, said = 10**40 + 1, "Keep \ud83d and \x00 and <|endoftext|>."
    history = [items.user(said) | {"serial": huge}, *items.tool_step(f"Error: {said}", f"cat {said}")]
    history += [*items.history(10, STEP)[1:], *items.tool_step(said)]
    history[-1]["serial"] = huge
    upstream.summarise = lambda call: f"Noted: {said}"
    for _ in range(2):
        _, client = await start(store=True, instructions=said, user=said, future=huge)
        await client.send(*history)
        sent = json.loads(upstream.turns[-1].raw)
        assert (sent["input"][0], sent["input"][-1]) == (history[0], history[-1])
        assert (sent["future"], sent["instructions"]) == (huge, said)
        assert f"Noted: {said}" in checkpoint_in(upstream.turns[-1])
        assert len(upstream.summaries) == 2  # one for each piece, and none after the restart


async def test_unknown_fields_and_items_pass_through_a_compaction(start, upstream):
    _, client = await start(future={"a": [1, None]}, metadata={"k": "v"})
    await until_compacted(client, upstream)
    outputs = [items.function_output(call, "ok") for call in client.open_calls]
    await client.send(*outputs, unknown := {"type": "from_the_future", "x": 1})
    sent = upstream.turns[-1].body
    assert (sent["future"], sent["metadata"], sent["input"][-1]) == ({"a": [1, None]}, {"k": "v"}, unknown)


@pytest.mark.parametrize(
    ("method", "path", "data"),
    [
        ("GET", "/files/file-1/content?purpose=a", None),
        ("POST", "/files", b"\x00\xff" * 600_000),
        ("DELETE", "/models/ft:a:b", None),
        ("POST", "/chat/completions", ODD_BODY),
        ("POST", "/responses/input_tokens", ODD_BODY),
        ("GET", "/responses/resp_unknown", None),
    ],
    ids=["download", "upload", "delete", "chat", "count", "retrieve"],
)
async def test_other_endpoints_are_relayed(start, upstream, method, path, data):
    upstream.intercept = lambda call: web.Response(status=207, body=b"\x00\xff", headers={"x-request-id": "req_1"})
    _, client = await start()
    reply = await client.request(method, path, data)
    [call] = upstream.requests
    assert (call.request.method, call.request.raw_path, call.raw) == (method, f"/v1{path}", data or b"")
    assert (reply.status, reply.raw, reply.headers["x-request-id"]) == (207, b"\x00\xff", "req_1")


@pytest.mark.parametrize("compacted", [False, True])
async def test_a_client_that_leaves_cancels_the_upstream_call(door, upstream, compacted):
    client = await door.open()
    await client.send(*items.history(12 if compacted else 1, STEP))
    upstream.queue(lambda call: asyncio.Event().wait())
    waiting = asyncio.create_task(client.step())
    await eventually(lambda: upstream.turns[1:] and upstream.turns[1].tokens)
    waiting.cancel()
    await asyncio.wait([waiting])
    await client.disconnect()
    assert await eventually(lambda: upstream.turns[1].cancelled)


async def test_a_real_process_logs_without_secrets_and_its_checkpoint_outlives_a_kill(serve, start, agent, upstream):
    upstream.window = 4_000
    server = await serve("--window", 4_000)
    client = await agent(server.url, "chain", key="sk-never-written")

    await until_compacted(client, upstream)
    await server.kill()

    log = server.stderr.read_text()

    assert [json.loads(line)["event"] for line in log.splitlines()].count("compaction") == 1
    assert client.key not in log
    assert "vendor folder" not in log

    window = window_of(client.replies[-1])
    client.url = (await start())[0].url
    assert window_of(await client.step(20)) == window
    assert len(upstream.summaries) == 1
