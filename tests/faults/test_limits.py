"""Input past a stated limit is refused by a process that has little memory and little CPU time to do it in."""

import gzip
import resource
import zlib
from contextlib import suppress

import aiohttp
import pytest

from foldline.codec.jsonio import MAX_BODY_BYTES, MAX_DEPTH
from foldline.codec.sse import MAX_FRAME_BYTES
from foldline.formats.body import MAX_ITEMS
from foldline.server.request_body import zstd
from tests.faults.checks import assert_clear_error
from tests.faults.streams import stream
from tests.support.agent import Reply
from tests.support.upstream import error_answer

MEMORY, CPU_SECONDS = 1 << 30, 15
MEBIBYTE = b" " * (1 << 20)


@pytest.fixture
async def client(upstream, way, proxy, serve, agent):
    """Afterwards, the proxy must still serve. mitmproxy runs in the test's process, which is not limited."""
    if way == "intercepted":
        server = await proxy()
    else:
        server = await serve("--window", 8_000)
        server.limit(resource.RLIMIT_DATA, MEMORY)
        server.limit(resource.RLIMIT_CPU, CPU_SECONDS)
        server.limit(resource.RLIMIT_CORE, 0)
    yield await agent(server.url)
    upstream.intercept = None
    await (await agent(server.url)).step()


def body_with(items, extra=b""):
    return b'{"type":"response.create","model":"test-model",%b"input":[%b]}' % (extra, items)


def nested(depth):
    return b"[" * depth + b"]" * depth


async def refused(upstream, client, body, code, status, headers=None):
    assert_clear_error(await client.request("POST", "/responses", body, headers), code, status)
    assert upstream.calls == []


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "chunked"])
@pytest.mark.also_through("intercepted")
async def test_a_body_that_is_too_large(upstream, client, declared):
    async def endless():
        for _ in range(1 if declared else 2 * MAX_BODY_BYTES >> 20):
            yield MEBIBYTE

    headers = {"content-length": str(MAX_BODY_BYTES + 1)} if declared else {}
    async with client.session.post(f"{client.url}/responses", data=endless(), headers=headers) as answer:
        reply = Reply(answer.status, answer.headers, await answer.json())
    assert_clear_error(reply, "request_too_large", 413)
    assert upstream.calls == []


def deflate_bomb():
    packer = zlib.compressobj()
    first, later = (packer.compress(MEBIBYTE) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + later * 4_096


BOMBS = {
    "gzip": lambda: gzip.compress(MEBIBYTE) * 4_096,
    "zstd": lambda: zstd.compress(MEBIBYTE) * 4_096,
    "deflate": deflate_bomb,
}


@pytest.mark.parametrize("encoding", BOMBS)
async def test_four_gigabytes_once_decompressed(upstream, client, encoding):
    await refused(upstream, client, BOMBS[encoding](), "request_too_large", 413, {"content-encoding": encoding})


async def test_nesting(upstream, client):
    for depth in (MAX_DEPTH + 2, 900, 5_000_000):
        await refused(upstream, client, body_with(b'{"x":%b}' % nested(depth)), "too_deeply_nested", 400)
        await refused(upstream, client, body_with(b"", b'"x":%b,' % nested(depth)), "too_deeply_nested", 400)
    deep = b'{"role":"user","content":"Hello.","x":%b}' % nested(MAX_DEPTH - 4)
    assert (await client.request("POST", "/responses", body_with(deep))).ok


async def test_too_many_items(upstream, client):
    await refused(upstream, client, body_with(b"{}" + b",{}" * MAX_ITEMS), "too_many_items", 413)


@pytest.mark.parametrize("around", [b"%b", b'{"role":"user","content":[%b]}'], ids=["as items", "in one item"])
async def test_thirty_million_values(upstream, client, around):
    """Within the limits on bytes and depth, and 2 GB once parsed."""
    upstream.intercept = lambda call: error_answer(500)
    reply = await client.request("POST", "/responses", body_with(around % (b"{}" + b",{}" * 30_000_000)))
    assert reply.status in (400, 413) and "limit" in reply.error["message"]
    assert upstream.calls == []


async def test_a_frame_that_is_too_large(upstream, client):
    async with client.session.ws_connect(f"{client.url}/responses") as socket:
        # Its header alone: a final text frame, masked, with a length of eight bytes.
        socket._writer.transport.write(b"\x81\xff" + (MAX_BODY_BYTES + 1).to_bytes(8) + b"mask" + MEBIBYTE[:1_000])
        assert (await socket.receive(20)).data == aiohttp.WSCloseCode.MESSAGE_TOO_BIG
    assert upstream.calls == []


@pytest.mark.parametrize("extra", [b"", b'"stream_id":"a",'], ids=["default lane", "named lane"])
@pytest.mark.also_through("intercepted")
async def test_a_frame_that_is_too_deep(upstream, client, extra):
    async with client.session.ws_connect(f"{client.url}/responses") as socket:
        await socket.send_str(body_with(nested(100_000), extra).decode())
        assert (await socket.receive_json())["error"]["code"] in ("too_deeply_nested", "invalid_frame")
    assert upstream.calls == []


@pytest.mark.parametrize(
    ("kind", "code"),
    [("text/event-stream", "upstream_event_too_large"), ("application/json", "upstream_answer_too_large")],
)
async def test_an_upstream_answer_that_never_ends(upstream, client, kind, code):
    async def endless(call):
        answer = await stream(call, b"data: ", kind=kind)
        with suppress(ConnectionError):
            for _ in range(16 * MAX_FRAME_BYTES >> 20):
                await answer.write(MEBIBYTE)
        return answer

    upstream.intercept = lambda call: endless(call) if call.body else None
    assert_clear_error(await client.step(check=False), code, 502)
