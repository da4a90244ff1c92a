"""What an upstream says at a WebSocket's handshake reaches the client."""

import gzip
import json

import aiohttp
import pytest
from aiohttp import web

from tests.support.codex import Codex
from tests.support.proxies import run_program

UPGRADE = {
    "connection": "upgrade",
    "upgrade": "websocket",
    "sec-websocket-version": "13",
    "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
}
USAGE_LIMIT = json.dumps({"error": {"type": "usage_limit_reached", "plan_type": "plus", "resets_at": 2**32}}).encode()
both_paths = pytest.mark.parametrize("path", ["responses", "realtime"])


@both_paths
@pytest.mark.parametrize(
    ("status", "body", "headers"),
    [
        (429, USAGE_LIMIT, {"content-type": "application/json", "retry-after": "7"}),
        (401, gzip.compress(b"{}", mtime=0), {"content-encoding": "gzip", "www-authenticate": "Bearer"}),
        (503, b"", {"x-request-id": "req_1"}),
    ],
    ids=["429", "401", "503"],
)
async def test_a_refusal_keeps_its_status_body_and_headers(upstream, proxy, path, status, body, headers):
    running = await proxy()
    upstream.intercept = lambda call: web.Response(status=status, body=body, headers=headers)
    async with aiohttp.ClientSession(auto_decompress=False) as session:
        answer = await session.get(f"{running.url}/{path}", headers=UPGRADE)
        assert (answer.status, await answer.read()) == (status, body)
    assert {name: answer.headers.get(name) for name in headers} == headers
    assert "x-should-retry" not in answer.headers


@both_paths
async def test_an_accepted_socket_keeps_its_headers(upstream, proxy, path):
    async def accept(call):
        socket = web.WebSocketResponse()
        socket.headers.extend([("x-limit", "1"), ("x-limit", "2")])
        await socket.prepare(call.request)
        await socket.receive()
        return socket

    running, upstream.intercept = await proxy(), accept
    async with aiohttp.ClientSession() as session, session.get(f"{running.url}/{path}", headers=UPGRADE) as answer:
        assert (answer.status, answer.headers.getall("x-limit", [])) == (101, ["1", "2"])


async def test_a_bare_429_behind_a_socket_is_no_spent_quota(start, upstream):
    _, client = await start("bridged")
    await client.step(20)
    upstream.intercept = lambda call: web.Response(status=429, text="Slow down.")
    reply = await client.step(20, check=False)
    assert (reply.status, reply.error["type"]) == (429, "rate_limit_error")


async def test_the_real_codex_says_when_to_try_again(upstream, proxy, tmp_path):
    codex = Codex(tmp_path, (await proxy(None)).url, websocket=True)
    upstream.intercept = lambda call: web.Response(status=429, body=USAGE_LIMIT, content_type="application/json")
    command = codex.program, "exec", "--skip-git-repo-check", "Hello."
    said = (await run_program(*command, env=codex.environment, cwd=codex.work)).stderr
    assert "try again at" in said.lower() and "Quota exceeded" not in said
