"""The upstream's client as `foldline serve` runs it: on uvloop, over TLS, and through a network's proxy."""

import asyncio
import base64
import gzip
import re
import socket
import ssl
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial

import pytest
from aiohttp import connector
from multidict import CIMultiDict

from foldline.codec.compression import zstd
from foldline.errors import ApiError
from foldline.upstream.client import Upstream
from tests.support.tls import loopback_tls

BODY = bytes(range(256)) * 4_096
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


class Network:
    """Loopback servers, and clients that trust them. All of it closes with `stack`."""

    def __init__(self, context):
        self.context, self.stack = context, AsyncExitStack()
        self.heads, self.tunnels = [], []

    async def listen(self, serve, context=None):
        async def quietly(reader, writer):
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                await serve(reader, writer)
            writer.transport.abort()

        server = await asyncio.start_server(quietly, "127.0.0.1", 0, ssl=context)
        self.stack.callback(server.close)
        return server.sockets[0].getsockname()[1]

    async def request(self, reader):
        self.heads.append(head := await reader.readuntil(b"\r\n\r\n"))
        await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))

    async def upstream(self, serve, proxy=None, silence=5):
        self.port = await self.listen(serve, self.context)
        upstream = Upstream(f"https://127.0.0.1:{self.port}/v1", silence)
        upstream.proxy = proxy  # the environment's is never used for loopback
        self.stack.push_async_callback(upstream.close)
        return upstream

    async def proxy(self, scheme):
        async def copy(reader, writer):
            while data := await reader.read(1 << 14):
                writer.write(data)
            await hang_up(writer)

        async def tunnel(reader, writer):
            self.tunnels.append(await reader.readuntil(b"\r\n\r\n"))
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
            self.stack.callback(far_writer.transport.abort)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

        port = await self.listen(tunnel, self.context if scheme == "https" else None)
        return f"{scheme}://me:pass@127.0.0.1:{port}"


async def hang_up(writer):
    """Ends TCP without TLS's farewell, as many servers do."""
    await asyncio.sleep(0.02)
    if not writer.transport.is_closing():
        with writer.get_extra_info("socket").dup() as raw:
            raw.shutdown(socket.SHUT_WR)
        await asyncio.Event().wait()


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request, tmp_path, monkeypatch):
    context, trusted = loopback_tls(tmp_path)
    monkeypatch.setattr(connector, "_SSL_CONTEXT_VERIFIED", ssl.create_default_context(cafile=trusted))

    async def within(scenario):
        network = Network(context)
        async with asyncio.timeout(20), network.stack:
            await scenario(network)

    return lambda scenario: pytest.importorskip(request.param).run(within(scenario))


async def post(upstream, body=b"{}"):
    return await upstream.call("POST", upstream.url("responses"), CIMultiDict(), body, streams=True)


@pytest.mark.parametrize("way", ["read", "relayed", "http", "https"])
def test_a_slow_reader_loses_nothing_when_the_upstream_hangs_up(run, way):
    async def scenario(network):
        sent, size = asyncio.Event(), 700_000 if way == "relayed" else 380_000  # a little past where reading pauses

        async def serve(reader, writer):
            await network.request(reader)
            writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % size)
            for at in range(0, size, 20_000):
                writer.write(BODY[at : at + 20_000])
                await asyncio.sleep(0.002)
            sent.set()
            await hang_up(writer)

        upstream = await network.upstream(serve, await network.proxy(way) if "http" in way else None)
        relay = partial(upstream.open, "POST", upstream.url("embeddings"), CIMultiDict(), b"{}")
        answer = await (relay() if way == "relayed" else post(upstream))
        await sent.wait()
        await asyncio.sleep(0.1)
        assert await answer.read() == BODY[:size]

    run(scenario)


def test_a_refused_body_that_was_never_read_does_not_hold_up_the_next_call(run):
    async def scenario(network):
        async def serve(reader, writer):
            if b"content-length: 2\r\n" in await reader.readuntil(b"\r\n\r\n"):
                writer.write(OK)
            else:
                writer.write(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")
            await asyncio.Event().wait()

        upstream = await network.upstream(serve, silence=2)
        assert (await post(upstream, BODY * 16)).status == 413
        assert await (await post(upstream)).read() == b"ok"

    run(scenario)


def test_calls_of_both_kinds_share_one_tunnel_whose_credential_stays_with_the_proxy(run):
    async def scenario(network):
        async def serve(reader, writer):
            while True:
                await network.request(reader)
                writer.write(OK)

        upstream = await network.upstream(serve, await network.proxy("http"))
        for body in (b"{}", BODY, b"{}"):
            assert await (await post(upstream, body)).read() == b"ok"
            assert await (await upstream.open("POST", upstream.url("embeddings"), CIMultiDict(), body)).read() == b"ok"
        secret = base64.b64encode(b"me:pass")
        assert [secret in head for head in network.tunnels] == [True]
        assert [secret in head for head in network.heads] == [False] * 6

    run(scenario)


@pytest.mark.parametrize(
    ("says", "port", "told"),
    [
        (b"", None, "stopped answering"),
        (b"HTTP/1.1 407 Who?\r\ncontent-length: 0\r\n\r\n", None, "proxy answered 407"),
        (b"", "no-number", "InvalidURL"),
    ],
    ids=["silent", "refusing", "misspelt"],
)
def test_a_proxy_that_opens_no_tunnel_is_a_clear_error(run, says, port, told):
    async def scenario(network):
        async def refuse(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(says)
            await reader.read()

        proxy = f"http://me:pass@127.0.0.1:{port or await network.listen(refuse)}"
        with pytest.raises(ApiError, match=told):
            await post(await network.upstream(None, proxy, silence=5 if says else 0.2))

    run(scenario)


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_tightly_packed_answer_comes_in_small_pieces(run, encoding):
    packed = {"gzip": gzip, "zstd": zstd}[encoding].compress(BODY * 8)

    async def scenario(network):
        async def serve(reader, writer):
            await network.request(reader)
            head = f"HTTP/1.1 200 OK\r\ncontent-encoding: {encoding}\r\ncontent-length: {len(packed)}\r\n\r\n"
            writer.write(head.encode() + packed)
            await reader.read()

        pieces = []
        async with aclosing(await post(await network.upstream(serve))) as answer:
            while not answer.is_exhausted and (piece := await answer.chunk()):
                pieces.append(piece)
        assert b"".join(pieces) == BODY * 8 and max(map(len, pieces)) < len(BODY)

    run(scenario)
