import pytest

from tests.compat.frozen import UPSTREAM, at_frozen_address, formats, restore_upstream
from tests.store.postgres import PostgresServer


@pytest.fixture(params=formats(), ids=lambda frozen: frozen.folder.name)
def frozen(request):
    return request.param


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, frozen, tmp_path):
    """Where the released store is. Today's code has not opened it yet."""
    if request.param == "sqlite":
        return frozen.to_sqlite(tmp_path / "store.db")
    return frozen.to_postgres(request.getfixturevalue("postgres").new_database(), tmp_path / "rows.db")


@pytest.fixture
async def upgraded(store, upstream, stack, proxy):
    """`await upgraded(window=..., policy=...)` starts today's Foldline on the released store."""
    await stack.enter_async_context(at_frozen_address(upstream))
    return lambda **options: proxy(upstream=UPSTREAM, store=store, **options)


@pytest.fixture
def resume(upgraded, upstream, agent):
    """`running, client = await resume(scene)`: the client is where it was when the release stopped."""

    async def both(scene, policy=None):
        restore_upstream(upstream, scene)
        upstream.lists_input = False  # only the store can give a chain back
        running = await upgraded(window=scene["window"], policy=policy or scene["policy"])
        options = {"key": scene["key"], "headers": scene["headers"], **scene["fields"]}
        client = await agent(running.url, scene["transport"], **options)
        client.history, client.previous = list(scene["history"]), scene["previous"]
        client.conversation = scene["conversation"]
        return running, client

    return both
