import pytest

from tests.behaviour.doors import DOORS, INTERCEPTED, format_of
from tests.behaviour.helpers import IN_ORDER, WINDOW


class Door:
    """One client, and the proxy that it reaches by one way in."""

    def __init__(self, name, upstream, proxy, agent):
        self.name, self._upstream, self._proxy, self._agent = name, upstream, proxy, agent
        self.format = format_of(name)

    async def open(self, window=WINDOW, policy=IN_ORDER, **fields):
        self._options = window, policy
        self._upstream.websocket = self.name != "bridged"
        self._upstream.chat.strict_roles = self.name == "chat_strict"
        self.proxy = await self._proxy(*self._options)
        transport = "websocket" if self.name == "bridged" else self.name
        self.client = await self._agent(self.proxy.url, transport, **fields)
        return self.client

    async def restart(self):
        """The client moves to a proxy that knows only what is in the store."""
        await self.client.disconnect()
        self.proxy = await self._proxy(*self._options)
        self.client.url = self.proxy.url


@pytest.fixture(params=DOORS)
def door(request, upstream, proxy, agent, monkeypatch):
    if request.param in INTERCEPTED:
        from tests.intercept.door import intercepted

        monkeypatch.setattr("foldline.server.app.serving", intercepted)
    return Door(request.param.removeprefix("intercepted_"), upstream, proxy, agent)


@pytest.fixture
def start(upstream, proxy, agent):
    """`running, client = await start(transport, window=..., policy=..., **fields)`, by any one door."""

    async def both(transport="history", window=WINDOW, policy=IN_ORDER, **fields):
        door = Door(transport, upstream, proxy, agent)
        await door.open(window, policy, **fields)
        return door.proxy, door.client

    return both
