import pytest

from tests.behaviour.helpers import IN_ORDER, WINDOW


@pytest.fixture
def start(proxy, upstream, agent):
    """A client behind a new proxy, with the fake as the kind of server that it expects."""

    async def started(transport="chat", dialect=None, *, window=WINDOW, policy=IN_ORDER, **fields):
        upstream.chat.strict_roles, upstream.chat.reasoning = transport == "chat_strict", dialect
        running = await proxy(window, policy)
        client = await agent(running.url, transport, **fields)
        client.native.reasoning, client.running = dialect, running
        return client

    return started
