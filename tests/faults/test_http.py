"""Answers as servers really frame them, written byte by byte to the proxy's own HTTP client."""

import asyncio
import base64
import gzip
import random
import re
import zlib

import pytest

from foldline.codec.compression import zstd
from tests.faults.checks import assert_clear_error
from tests.faults.streams import encoded, response_events

EVENTS = encoded(response_events())
OK = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
HANG_UP = None


def sized(body, more=b""):
    return OK + more + b"content-length: %d\r\n\r\n" % len(body) + body


def chunked(body, size=50, mark=b"", trailer=b""):
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    framed = b"".join(b"%x%b\r\n%b\r\n" % (len(piece), mark, piece) for piece in pieces)
    return OK + b"transfer-encoding: chunked\r\n\r\n" + framed + b"0\r\n" + trailer + b"\r\n"


class RawServer:
    """Answers each request with `script`: pieces to write, of which HANG_UP closes the connection."""

    def __init__(self):
        self.script, self.heads, self.connections = [], [], 0

    async def serve(self, reader, writer):
        self.connections += 1
        try:
            while True:
                self.heads.append(head := await reader.readuntil(b"\r\n\r\n"))
                length = re.search(rb"(?i)content-length: (\d+)", head)
                await reader.readexactly(int(length[1]) if length else 0)
                for piece in self.script:
                    if piece is HANG_UP:
                        return
                    writer.write(piece)
                    await asyncio.sleep(0.001)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()


@pytest.fixture
async def raw(stack):
    server = RawServer()
    listening = await asyncio.start_server(server.serve, "127.0.0.1", 0)
    stack.callback(listening.close)
    server.origin = f"127.0.0.1:{listening.sockets[0].getsockname()[1]}"
    return server


@pytest.fixture
async def client(raw, proxy, agent):
    return await agent((await proxy(upstream=f"http://{raw.origin}/v1")).url)


async def answer_to(client):
    async with client.session.post(f"{client.url}/responses", json=client.fields | {"input": "Hello."}) as answer:
        return await answer.read(), answer.headers


def in_members(compress, body):
    return b"".join(compress(bytes([byte])) for byte in body)


FRAMINGS = {
    "a length": sized(EVENTS),
    "chunks": chunked(EVENTS),
    "a burst of tiny chunks": chunked(EVENTS, size=1),
    "chunk extensions and a trailer": chunked(EVENTS, mark=b";a=b", trailer=b"x-late: 1\r\n"),
    "a space after each size": chunked(EVENTS, mark=b" "),
    "early hints first": b"HTTP/1.1 103 Early Hints\r\nx-late: 1\r\n\r\n" + sized(EVENTS),
    "gzip": sized(gzip.compress(EVENTS), b"content-encoding: GZIP\r\n"),
    "deflate": sized(zlib.compress(EVENTS), b"content-encoding: deflate\r\n"),
    "zstd": sized(zstd.compress(EVENTS), b"content-encoding: zstd\r\n"),
    "bare deflate": sized(zlib.compress(EVENTS, wbits=-15), b"content-encoding: deflate\r\n"),
    "gzip in many members": sized(in_members(gzip.compress, EVENTS), b"content-encoding: gzip\r\n"),
    "zstd in many frames": sized(in_members(zstd.compress, EVENTS), b"content-encoding: zstd\r\n"),
    "control characters in a header": sized(EVENTS, b"x-odd: a\x01b\x7f\r\n"),
}


@pytest.mark.parametrize("framing", FRAMINGS)
async def test_every_framing_gives_the_same_answer_on_one_connection(raw, client, framing):
    data = FRAMINGS[framing]
    for cut in [0, *random.Random(0).sample(range(len(data) - 60), 4)]:
        raw.script = [data[:cut], data[cut:]]
        body, headers = await answer_to(client)
        assert body == EVENTS and "x-late" not in headers and "content-encoding" not in headers
    assert raw.connections == 1


@pytest.mark.parametrize(
    "script",
    [
        [OK + b"\r\n" + EVENTS, HANG_UP],
        [sized(EVENTS, b"connection: close\r\n")],
        [sized(EVENTS).replace(b"HTTP/1.1", b"HTTP/1.0")],
        [sized(EVENTS) + sized(b"data: an answer that nobody asked for\n\n")],
        [sized(EVENTS) + b"junk"],
    ],
    ids=["ended by closing", "asks to close", "HTTP/1.0", "two answers", "junk after the answer"],
)
async def test_a_connection_that_is_not_clean_is_not_used_again(raw, client, script):
    raw.script = script
    assert [(await answer_to(client))[0] for _ in range(2)] == [EVENTS, EVENTS]
    assert raw.connections == 2


@pytest.mark.parametrize(
    "script",
    [
        [HANG_UP],
        [b"SSH-2.0-OpenSSH\r\n"],
        [b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: other\r\n\r\n"],
        [OK, *[b"x-filler: " + b"x" * 300_000 + b"\r\n"] * 5],
        [sized(b"{}" * 9).replace(b"text/event-stream", b"application/json")[:-3], HANG_UP],
        [sized(b"no gzip", b"content-encoding: gzip\r\n")],
        [sized(b"no brotli", b"content-encoding: br\r\n")],
    ],
    ids=["nothing", "no HTTP", "an upgrade", "endless headers", "half a body", "bad gzip", "bad brotli"],
)
async def test_a_broken_answer_is_a_clear_error_and_is_not_resent(raw, client, script):
    raw.script = script
    assert_clear_error(await client.step(check=False), "upstream_disconnected", 502)
    assert len(raw.heads) == 1


async def test_calls_go_through_the_networks_proxy_with_its_credential(raw, proxy, agent, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://me:pass@{raw.origin}")
    raw.script = [sized(EVENTS)]
    client = await agent((await proxy(upstream="http://127.0.0.2:9/v1")).url)
    assert [(await answer_to(client))[0] for _ in range(2)] == [EVENTS, EVENTS]
    for head in raw.heads:
        assert head.startswith(b"POST http://127.0.0.2:9/v1/responses HTTP/1.1\r\nHost: 127.0.0.2:9\r\n")
        assert head.count(base64.b64encode(b"me:pass")) == 1


async def test_a_relayed_answer_survives_a_control_character_in_a_header(raw, client):
    raw.script = [sized(b"{}", b"x-odd: a\x01b\r\n")]
    async with client.session.get(f"{client.url}/files") as answer:
        assert (answer.status, answer.headers["x-odd"]) == (200, "a b")
