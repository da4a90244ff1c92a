"""Two `foldline serve` processes on one real PostgreSQL."""

import asyncio
from contextlib import closing

import aiohttp
import pytest

from foldline.store import open_store, queries
from tests.operations.helpers import STEP, WINDOW, Gate, get, policy_file, until_status
from tests.store.conftest import postgres  # noqa: F401
from tests.support.agent import TASK
from tests.support.proxies import eventually


@pytest.fixture
def database(request):
    return request.getfixturevalue("postgres").new_database()


@pytest.mark.parametrize("transport", ["history", "chain"])
async def test_a_conversation_alternates_between_replicas_and_outlives_one(
    serve, upstream, agent, database, tmp_path, transport
):
    upstream.window = WINDOW
    arguments = ("--store", database, "--window", WINDOW, "--policy", policy_file(tmp_path))
    first, second = await asyncio.gather(serve(*arguments), serve(*arguments))
    client = await agent(first.url, transport)
    for step in range(30):
        client.url = (first, second)[step % 2].url
        await client.step(STEP)

    # The worst moment: it has paid for a summary and committed the checkpoint, and the client has had no answer.
    client.url, paid, usual = first.url, len(upstream.summaries), upstream.script
    held = Gate("Never sent.")
    upstream.script = lambda call: (held if len(upstream.summaries) > paid else usual)(call)
    growing = asyncio.create_task(client.grow(20, STEP))
    await eventually(lambda: len(upstream.summaries) > paid and upstream.calls[-1].purpose == "turn")
    await first.kill()
    with pytest.raises(aiohttp.ClientError):
        await growing
    upstream.script, client.url = usual, second.url
    await client.step(STEP)
    assert len(upstream.summaries) == paid + 1, "the retry bought a second summary"
    await client.grow(20, STEP)

    assert upstream.refusals == []
    assert all(TASK in turn.text for turn in upstream.turns)
    [conversation] = {reply.headers["x-foldline-conversation"] for reply in client.replies}
    assert await second.stop() == 0
    with closing(open_store(database)) as store:
        assert queries.count_conversations(store.database) == 1
        cursors = [store.checkpoint(window.id).cursor for window in queries.checkpoints(store.database, conversation)]
    assert len(upstream.summaries) == len(cursors) == len(set(cursors)) >= 6


@pytest.mark.expects_fault("store")
async def test_readiness_follows_the_store_and_requests_go_on_without_it(serve, upstream, agent, database, request):
    server, running = await serve("--store", database), request.getfixturevalue("postgres")
    client = await agent(server.url)
    assert (await get(server, "/readyz"))[0] == 200
    await asyncio.to_thread(running.stop)
    try:
        assert [(await get(server, path))[0] for path in ("/readyz", "/healthz")] == [503, 200]
        await client.step()
    finally:
        await asyncio.to_thread(running.start)
    await until_status(server, "/readyz", 200)
    assert await server.stop() == 0
    assert "not-for-messages" not in server.stderr.read_text()
    with closing(open_store(database)) as store:
        assert queries.total([totals for _, totals in queries.grouped_usage(store.database, ["model"], 0)]).turns == 1
