import pytest

from tests.behaviour.helpers import IN_ORDER, WINDOW


@pytest.fixture
def start(upstream, proxy, agent):
    """`running, client = await start()`: a proxy, and a client that writes its history as Claude Code does."""

    async def both(transport="messages", window=WINDOW, policy=IN_ORDER, **fields):
        running = await proxy(window, policy)
        return running, await agent(running.url, transport, **fields)

    return both
