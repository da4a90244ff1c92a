"""A store that is full, locked, damaged, newer or gone costs durability for a while, and never a request."""

import asyncio
import random
import resource
import signal
import sqlite3
from contextlib import ExitStack, closing, contextmanager

import aiohttp
import pytest

from foldline.engine import deferred
from foldline.errors import ConfigError
from foldline.store import async_store, sqlite
from tests.faults import checks
from tests.faults.effort import times
from tests.store.postgres import PostgresServer
from tests.support.agent import TASK

WINDOW = 4_000
pytestmark = pytest.mark.expects_fault("store")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(async_store, "_REST", 0.05)
    monkeypatch.setattr(sqlite, "_BUSY_SECONDS", 0.02)


def connected(path):
    return closing(sqlite3.connect(path, timeout=20, isolation_level=None))


@contextmanager
def locked(started):
    with connected(started.store.database.path) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def full(started):
    """SQLite's own "database or disk is full", from a cap on its pages."""
    database = started.store.database
    connect = database.connect

    def capped():
        connection = connect()
        connection.execute("PRAGMA max_page_count = 1")
        return connection

    database.connect = capped
    database._close_idle()
    yield
    database.connect = connect


async def readiness(started):
    async with aiohttp.request("GET", f"{started.origin}/readyz") as answer:
        return answer.status


async def until_ready(started):
    async with asyncio.timeout(30):
        while await readiness(started) != 200:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    await started.flush()


async def ride_out(upstream, started, agent, outage):
    """Two clients go through checkpoints during the outage. Afterwards, all that they did is in the store."""
    clients = [await agent(started.url, transport, seed=transport) for transport in ("history", "chain")]
    await asyncio.gather(*(client.grow(2, 600) for client in clients))
    await started.flush()
    counted = checks.faults_counted("store")
    with outage:
        await asyncio.gather(*(client.grow(9, 600) for client in clients))
        assert checks.faults_counted("store") > counted
    await asyncio.gather(*(client.step(600) for client in clients))
    await until_ready(started)
    replies = [reply for client in clients for reply in client.replies]
    windows = {reply.headers["x-foldline-window"] for reply in replies} - {"0"}
    assert len(windows) >= 2 and all(map(started.store.checkpoint, windows))
    assert started.store.database.rows("SELECT COUNT(*) FROM links") == [(len(clients[1].replies),)]
    assert started.store.database.rows("SELECT COUNT(*) FROM turns WHERE purpose = 'turn'") == [(len(replies),)]
    assert upstream.refusals == []


@pytest.mark.parametrize("outage", [locked, full])
async def test_sqlite_refuses_writes_for_a_while(upstream, proxy, agent, outage):
    started = await proxy(window=WINDOW)
    await ride_out(upstream, started, agent, outage(started))


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


async def test_postgres_goes_away_and_comes_back(postgres, upstream, proxy, agent):
    @contextmanager
    def gone():
        postgres.stop()
        try:
            yield
        finally:
            postgres.start()

    await ride_out(upstream, await proxy(window=WINDOW, store=postgres.new_database()), agent, gone())


async def test_postgres_stops_answering_for_a_while(postgres, upstream, proxy, agent, monkeypatch):
    monkeypatch.setattr(async_store, "_PATIENCE", 0.5)
    monkeypatch.setattr(async_store, "_REST", 1)
    started = await proxy(window=WINDOW, store=postgres.new_database())

    @contextmanager
    def stuck():
        with closing(started.store.database.connect()) as other:
            other.execute("SET idle_in_transaction_session_timeout = 0; BEGIN; LOCK conversations, checkpoints")
            yield

    await ride_out(upstream, started, agent, stuck())


async def test_a_proxy_that_cannot_write_says_that_it_is_not_ready(proxy, agent):
    started = await proxy()
    with locked(started):
        await (await agent(started.url, "chain")).step()
        for _ in range(30):
            assert await readiness(started) == 503
            await asyncio.sleep(0.01)
    await until_ready(started)


@pytest.mark.parametrize("transport", ["history", "chain"])
async def test_an_outage_longer_than_the_backlog_leaves_no_dangling_record(proxy, agent, monkeypatch, transport):
    monkeypatch.setattr(async_store, "_BACKLOG_SECONDS", 0)
    monkeypatch.setattr(deferred, "_DELAY_SECONDS", 60)  # so that bookkeeping is always waiting when writes are lost
    started = await proxy(window=WINDOW)
    client = await agent(started.url, transport)
    with locked(started):
        await client.grow(9, 600)
        await started.flush()
    await until_ready(started)
    await client.grow(9, 600)
    await until_ready(started)
    assert checks.store_faults(started.store.database.path) == []


@pytest.mark.parametrize("transport", ["history", "chain"])
async def test_a_request_under_way_when_writes_are_lost_builds_on_none(proxy, agent, upstream, monkeypatch, transport):
    monkeypatch.setattr(async_store, "_REST", 0)
    started = await proxy(window=WINDOW)
    client = await agent(started.url, transport)

    def lose_and_recover(call):
        upstream.intercept = None
        started.engine.store.on_loss()
        outage.close()

    with ExitStack() as outage:
        outage.enter_context(locked(started))
        await client.grow(9, 600)
        upstream.intercept = lose_and_recover
        await client.grow(9, 600)
    await until_ready(started)
    assert checks.store_faults(started.store.database.path) == []


@pytest.mark.also_through("workers")
async def test_a_disk_too_full_for_the_store_and_the_log(upstream, serve, agent):
    upstream.window = WINDOW
    server = await serve("--window", WINDOW)
    clients = [await agent(server.url, transport) for transport in ("history", "history_plain", "chain", "websocket")]
    await asyncio.gather(*(client.step() for client in clients))
    server.limit(resource.RLIMIT_FSIZE, 0)
    await asyncio.wait_for(asyncio.gather(*(client.grow(9, 600) for client in clients)), 30)
    server.limit(resource.RLIMIT_FSIZE, resource.RLIM_INFINITY)
    await asyncio.gather(*(client.step() for client in clients))


async def worked_then_stopped(upstream, serve, agent):
    upstream.window = WINDOW
    server = await serve("--window", WINDOW)
    clients = [await agent(server.url, transport, seed=transport) for transport in ("history", "chain")]
    await asyncio.gather(*(client.grow(9, 600) for client in clients))
    await server.signal(signal.SIGTERM)
    return clients


async def carry_on(upstream, started, clients):
    sent = len(upstream.turns)
    for client in clients:
        client.url = started.url
        await client.grow(7, 600)
    assert all(TASK in call.text for call in upstream.turns[sent:])


DAMAGE = {
    "replacement": "UPDATE checkpoints SET replacement = substr(replacement, 1, 50)",
    "other content": "UPDATE checkpoints SET replacement = x'5b5d'",
    "memory": "UPDATE checkpoints SET memory = x'ff00', summary = x'7b'",
    "segments": "UPDATE segments SET items = substr(items, 1, 50)",
    "lost segments": "DELETE FROM segments WHERE parent = ''",
    "links": "UPDATE links SET output = x'5b7b'",
    "lost table": "DROP TABLE checkpoints",
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_record_is_reported_and_not_trusted(upstream, serve, proxy, agent, aftermath, tmp_path, damage):
    clients = await worked_then_stopped(upstream, serve, agent)
    with connected(tmp_path / "store.db") as other:
        other.execute(DAMAGE[damage])
    assert checks.store_faults(tmp_path / "store.db")
    started = await proxy(window=WINDOW)
    aftermath.stores.clear()
    await carry_on(upstream, started, clients)


@pytest.mark.parametrize("seed", range(times(2, 40)))
async def test_pages_of_noise(upstream, serve, proxy, agent, aftermath, tmp_path, seed):
    clients = await worked_then_stopped(upstream, serve, agent)
    path, rng = tmp_path / "store.db", random.Random(seed)
    data = bytearray(path.read_bytes())
    for start in rng.sample(range(8 * 4_096, len(data), 4_096), 8):  # the first pages hold the schema
        data[start : start + 4_096] = rng.randbytes(4_096)
    path.write_bytes(data)
    aftermath.stores.clear()
    try:
        started = await proxy(window=WINDOW)
    except ConfigError as refusal:
        assert "malformed" in str(refusal)
        return
    aftermath.stores.clear()
    assert checks.store_faults(path)
    await carry_on(upstream, started, clients)


@pytest.mark.parametrize("cause", ["upgrade", "not a database"])
async def test_a_newer_or_ruined_store_is_refused_untouched(serve, proxy, aftermath, tmp_path, cause):
    await (await serve()).signal(signal.SIGTERM)
    path = tmp_path / "store.db"
    with connected(path) as other:
        other.execute("UPDATE foldline SET version = version + 1")
    if cause == "not a database":
        path.write_bytes(b"ruin" + path.read_bytes()[4:])
    aftermath.stores.clear()
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=cause):
        await proxy()
    assert path.read_bytes() == before
