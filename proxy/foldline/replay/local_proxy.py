"""The real proxy in this process, in front of a simulator, and a client that sends its whole history."""

import contextlib
import io
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.policy import Policy
from foldline.server.app import Options, Proxy, serving
from foldline.simulator.server import Simulator

_HEADERS = {"authorization": "Bearer simulated", "content-type": "application/json", "user-agent": "foldline-simulator"}


@contextlib.asynccontextmanager
async def proxy_for(simulator: Simulator, policy: Policy, store: str | None = None) -> AsyncIterator[Proxy]:
    """With no `store`, one that is erased afterwards."""
    with tempfile.TemporaryDirectory(prefix="foldline-") as folder:
        store = store or str(Path(folder, "store.db"))
        options = Options(
            upstream=simulator.url, port=0, window=simulator.window, store=store, policy=policy, traces=False
        )
        async with serving(options) as proxy:
            yield proxy


@dataclass
class HistoryClient:
    """A Responses client that sends its whole history at each step, with `store: false`."""

    session: aiohttp.ClientSession
    url: str
    conversations: set[str] = field(default_factory=set)  # as Foldline named them

    async def respond(self, fields: Json, history: Sequence[bytes]) -> Json:
        """The response, or an object with only `error`."""
        encoded = {name: jsonio.dumps(value) for name, value in (fields | {"store": False}).items()}
        body = io.BytesIO(jsonio.join_object(encoded | {"input": jsonio.join_array([*history])}))
        async with self.session.post(f"{self.url}/responses", data=body, headers=_HEADERS) as answer:
            self.conversations.update(answer.headers.getall("x-foldline-conversation", ()))
            return jsonio.load_object(await answer.read())

    async def compactions(self, proxy: Proxy) -> int:
        await proxy.flush()
        return sum(found.compactions for found in map(proxy.store.conversation, self.conversations) if found)


@contextlib.asynccontextmanager
async def client_of(url: str) -> AsyncIterator[HistoryClient]:
    async with aiohttp.ClientSession() as session:
        yield HistoryClient(session, url)
