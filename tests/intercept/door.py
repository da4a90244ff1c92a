"""The interception door, for clients that know nothing of proxies."""

import asyncio
import contextlib
import functools
import ssl
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from yarl import URL

pytest.importorskip("mitmproxy")

from foldline.server.intercept.proxy import intercepting
from tests.support.relays import listening, splice


@functools.cache
def _authority():
    """One for all tests: making a CA takes a while."""
    return tempfile.TemporaryDirectory(prefix="foldline-ca-")


def opened(options, upstreams):
    return intercepting(options, upstreams, Path(_authority().name) / "ca")


@contextlib.asynccontextmanager
async def intercepted(options):
    """Stands in for `serving`. Each connection to the proxy's `url` goes on by CONNECT and TLS through mitmproxy."""
    base = URL(options.upstream)
    async with opened(options, [options.upstream]) as door:
        trust = ssl.create_default_context(cafile=door.certificate)

        async def connect(*near):
            far = await tunnel(door.origin, base.host, base.port)
            await far[1].start_tls(trust, server_hostname=base.host)
            await splice(near, far)

        async with listening(connect) as port:
            [proxy] = door.proxies
            yield replace(proxy, origin=f"http://127.0.0.1:{port}")


async def tunnel(proxy_url, host, port):
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(proxy_url).port)
    writer.write(f"CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n\r\n".encode())
    assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
    return reader, writer
