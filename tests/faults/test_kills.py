"""`kill -9` at seeded moments, under clients that keep compacting: what a client was told of is in the store, whole."""

import asyncio
import os
import random
import signal
from contextlib import closing, suppress

import aiohttp
import pytest

from foldline.store import open_store
from tests.faults import checks
from tests.faults.effort import times
from tests.support.agent import TASK
from tests.support.proxies import eventually

WINDOW = 4_000
LIVES_A_CONVERSATION = 10
CLIENTS = [("history", {}), ("history_plain", {"store": True}), ("chain", {}), ("chain", {"stream": False})]


def receipt(client, reply):
    return reply.response["id"] * client.fields["store"], reply.headers["x-foldline-window"]


async def work(client, acknowledged):
    with suppress(aiohttp.ClientError):
        for _ in range(200):
            acknowledged.append(receipt(client, await client.step(600)))


def assert_kept(location, acknowledged):
    assert checks.store_faults(location) == []
    with closing(open_store(location, create=False)) as store:
        links = dict(store.database.rows("SELECT id, segment FROM links"))
        checkpoints = {id for (id,) in store.database.rows("SELECT id FROM checkpoints")}
    assert {response for response, _ in acknowledged} - {""} <= links.keys()
    assert {window for _, window in acknowledged} - {"0"} <= checkpoints
    assert all(links.values())


async def test_nothing_acknowledged_is_lost(upstream, serve, agent, tmp_path):
    upstream.window, upstream.lists_input = WINDOW, False  # only the store can give a chain back
    rng, acknowledged = random.Random(0), []
    for life in range(times(5, 200)):
        server = await serve("--window", WINDOW)
        if life % LIVES_A_CONVERSATION == 0:
            clients = [await agent("", name, seed=(life, at), **fields) for at, (name, fields) in enumerate(CLIENTS)]
        for client in clients:
            client.url = server.url
        working = asyncio.gather(*(work(client, acknowledged) for client in clients))
        goal = len(acknowledged) + rng.randint(4, 24)
        await eventually(lambda goal=goal, working=working: len(acknowledged) >= goal or working.done(), 60)
        await asyncio.sleep(rng.uniform(0, 0.03))
        await server.signal(signal.SIGKILL)
        await working
        assert len(acknowledged) >= goal
        assert_kept(str(tmp_path / "store.db"), acknowledged)
        assert all(TASK in call.text for call in upstream.turns if call.items)
        assert [call for call in upstream.refusals if call.body] == []
        upstream.calls.clear()
        upstream.requests.clear()
    windows = {window for _, window in acknowledged} - {"0"}
    print(f"{life + 1} kills, {len(acknowledged)} steps acknowledged, {len(windows)} checkpoints")
    assert len(windows) >= len(CLIENTS)


@pytest.mark.parametrize("way", ["workers"])
async def test_a_killed_workers_clients_carry_on_and_lose_nothing(upstream, serve, agent, tmp_path):
    upstream.window, upstream.lists_input = WINDOW, False
    server, acknowledged = await serve("--window", WINDOW, in_turn=False), []
    clients = [await agent(server.url, name, seed=at, **fields) for at, (name, fields) in enumerate(CLIENTS)]
    await asyncio.gather(*(client.grow(7, 600) for client in clients))

    def kill_one(call):
        upstream.intercept = None
        os.kill(server.workers()[0], signal.SIGKILL)

    async def retrying(client):
        while len(client.replies) < 16:
            with suppress(aiohttp.ClientError):
                acknowledged.append(receipt(client, await client.step(600)))

    upstream.intercept = lambda call: kill_one(call) if call.body and call.purpose == "turn" else None
    await asyncio.gather(*map(retrying, clients))
    await eventually(lambda: "worker_died" in server.stderr.read_text())
    assert_kept(str(tmp_path / "store.db"), acknowledged)
    assert all(TASK in call.text for call in upstream.turns if call.items)
    assert [call for call in upstream.refusals if call.body] == []
