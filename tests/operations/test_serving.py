"""One `foldline serve`: metrics, and shutdown."""

import asyncio
import re
from contextlib import closing
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from foldline import metrics
from foldline.server.health import Operations
from foldline.store import open_store, queries
from tests.operations.helpers import STEP, WINDOW, Gate, get, samples, total
from tests.support.proxies import eventually


async def test_metrics_are_foldlines_own_bounded_and_guarded(serve, upstream, agent):
    upstream.window = WINDOW
    server = await serve("--window", WINDOW, "--token", "secret")
    client = await agent(server.url)
    await client.grow(12, STEP)
    before = await samples(server)
    for number in range(5):
        stranger = await agent(server.url, key=f"sk-{number}", model=f"model-{number}")
        await stranger.step(headers={"x-foldline-conversation": f"label-{number}"})
        await stranger.request("GET", f"/path-{number}")
    after = await samples(server)
    assert all(sample.name.startswith("foldline_") for sample in after)
    assert not re.search(r"-\d", str([sample.labels for sample in after]))
    assert {name for sample in after for name in sample.labels} <= {
        *("door", "status", "purpose", "kind", "reason", "implementation", "part", "le")
    }
    assert [total(found, "foldline_requests_total", status="2xx") for found in (before, after)] == [12, 17]
    assert total(after, "foldline_compactions_total", status="installed") >= 1

    for forwarded in ("x-forwarded-for", "forwarded", "x-real-ip"):
        for token, status in (("", 401), ("Bearer wrong", 401), ("Bearer secret", 200)):
            assert (await get(server, "/metrics", authorization=token, **{forwarded: "127.0.0.1"}))[0] == status
    assert (await get(server, "/readyz", forwarded="for=x"))[0] == 200


async def test_metrics_need_the_token_from_another_address():
    [handler] = [route.handler for route in Operations(None, "secret").routes() if route.path == "/metrics"]
    with pytest.raises(web.HTTPUnauthorized):
        await handler(make_mocked_request("GET", "/metrics").clone(remote="192.0.2.1"))
    request = make_mocked_request("GET", "/metrics", {"authorization": "Bearer secret"})
    assert (await handler(request.clone(remote="192.0.2.1"))).status == 200


def test_the_guide_names_every_metric():
    guide = (Path(__file__).parents[2] / "docs" / "operations.md").read_text(encoding="utf-8")
    names = [metric.describe()[0].name for name, metric in vars(metrics).items() if name.isupper()]
    assert [name for name in names if f"`{name}" not in guide] == []


@pytest.mark.parametrize("workers", [1, 2])
async def test_sigterm_lets_answers_finish_and_writes_their_counts(serve, upstream, agent, tmp_path, workers):
    upstream.script = gate = Gate("Finished.")
    server = await serve("--workers", workers)
    clients = [await agent(server.url, transport, seed=transport) for transport in ("history", "websocket")]
    steps = asyncio.gather(*(client.ask(client.transport) for client in clients))
    await eventually(lambda: len(upstream.turns) == 2)
    server.process.terminate()
    await eventually(lambda: server.stderr.read_text().count('"stopping"') == workers)
    server.process.terminate()  # as when a process and then its group are signalled
    with pytest.raises(aiohttp.ClientConnectorError):
        await get(server, "/healthz")
    gate.opened.set()
    assert [reply.text for reply in await steps] == ["Finished."] * 2
    assert (await clients[1]._socket.receive()).data == aiohttp.WSCloseCode.GOING_AWAY
    assert await server.process.wait() == 0
    with closing(open_store(str(tmp_path / "store.db"))) as store:
        usage = queries.total([totals for _, totals in queries.grouped_usage(store.database, ["model"], 0)])
    assert (usage.turns, usage.input_tokens) == (2, sum(turn.tokens for turn in upstream.turns))


async def test_a_stream_that_outlasts_its_grace_is_cut(serve, upstream, agent):
    upstream.script = Gate("Never sent.")
    server = await serve("--grace", 0.2)
    step = asyncio.create_task((await agent(server.url)).step())
    await eventually(lambda: upstream.turns)
    assert await server.stop() == 0
    with pytest.raises(aiohttp.ClientError):
        await step
