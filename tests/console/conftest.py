import asyncio
import json
from contextlib import closing

import pytest
import structlog
from typer.testing import CliRunner

from foldline.cli.main import app
from foldline.store import open_store
from tests.support.proxies import eventually


class Commands:
    """Runs the commands in this process, on the store that the `proxy` fixture uses."""

    def __init__(self, path):
        self.path, self.app = path, app

    async def run(self, *arguments, **options):
        """Raises ConfigError and StoreError, which the real entry point turns into one line."""
        arguments = [*map(str, arguments), "--store", str(self.path)]
        return await asyncio.to_thread(CliRunner().invoke, self.app, arguments, catch_exceptions=False, **options)

    async def json(self, *arguments):
        result = await self.run(*arguments, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)


@pytest.fixture(autouse=True)
def quiet_proxy():
    """A proxy in this process would log into the output that a command's runner captures."""
    with structlog.testing.capture_logs():
        yield


@pytest.fixture
def cli(tmp_path):
    return Commands(tmp_path / "store.db")


@pytest.fixture
def store(cli):
    with closing(open_store(str(cli.path))) as store:
        yield store


@pytest.fixture
def recorded(store):
    """`await recorded(client, ...)` waits for the proxy's batched writes, and gives the latest conversation's id."""

    async def wait(*clients):
        expected = [(sum(len(client.replies) for client in clients),)]
        await eventually(lambda: store.database.rows("SELECT SUM(turns) FROM conversations") == expected)
        return store.database.rows("SELECT id FROM conversations ORDER BY updated_at DESC")[0][0]

    return wait
