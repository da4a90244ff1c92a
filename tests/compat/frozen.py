"""What a release left behind, and the means to put it back: its store, its clients and its upstream's state."""

import asyncio
import contextlib
import errno
import json
import shutil
import socket
import sqlite3
import time
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.state import Kept

# An account is a hash of the upstream's URL, so the port is part of the frozen data. It is below the ephemeral range.
PORT = 28_484
UPSTREAM = f"http://127.0.0.1:{PORT}/v1"
MCP_SECRETS = ("made-up-mcp-authorization", "made-up-mcp-header")
STORE_KEY = "a-made-up-key-for-the-frozen-store"
RULES = "# Rules\nRun the linter before each commit, and keep amounts in whole cents."
CODE = "\n".join(f"value_{number} = compute({number})" for number in range(1, 13))
_MOMENTS = {"at", "created_at", "updated_at", "expires_at"}
_HOUR = 3_600


@contextlib.asynccontextmanager
async def at_frozen_address(upstream):
    """Serves the fake at UPSTREAM too. The port is its own lock: tests that run in parallel take turns."""
    with await _listener() as listener:
        runner = web.AppRunner(upstream.application(), access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield
        finally:
            await runner.cleanup()


async def _listener():
    for _ in range(9_000):
        try:
            return socket.create_server(("127.0.0.1", PORT))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        await asyncio.sleep(0.01)
    raise AssertionError(f"another program holds port {PORT}, which the frozen accounts need")


class Frozen:
    """One `format-N` folder, or the folder `encrypted` in it, which has only a store and a scene."""

    def __init__(self, folder):
        self.folder = folder

    @property
    def identities(self):
        return json.loads((self.folder / "identities.json").read_bytes())

    @property
    def usage(self):
        return json.loads((self.folder / "usage.json").read_bytes())

    def scene(self, name):
        return json.loads((self.folder / "scenes" / f"{name}.json").read_bytes())

    def to_sqlite(self, path):
        """A copy in its own format. Only its times are moved, to the present, or retention would erase it."""
        shutil.copyfile(self.folder / "store.sqlite", path)
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as store:
            [(written,)], now = store.execute("SELECT MAX(at) FROM turns"), time.time()
            store.execute("BEGIN")
            for table in _tables(store):
                for column in _MOMENTS & _columns(store, table).keys():
                    store.execute(f"UPDATE {table} SET {column} = {column} + ?", [now - written])
            store.execute("UPDATE usage SET hour = hour + ?", [int(now // _HOUR - written // _HOUR) * _HOUR])
            store.execute("COMMIT")
        return str(path)

    def to_postgres(self, url, scratch):
        """The same tables and rows, declared as the release declares them there. None of today's code takes part."""
        import psycopg

        with contextlib.closing(sqlite3.connect(self.to_sqlite(scratch))) as source, psycopg.connect(url) as target:
            for (definition,) in source.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL ORDER BY rowid"):
                target.execute(definition.replace(" BLOB", " BYTEA").replace(" TEXT", ' TEXT COLLATE "C"'))
            for table in _tables(source):
                kinds = _columns(source, table).values()
                with target.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                    for row in source.execute(f"SELECT * FROM {table}"):
                        pairs = zip(row, kinds, strict=True)
                        copy.write_row([bool(value) if kind == "BOOLEAN" else value for value, kind in pairs])
        return url


def formats():
    return [Frozen(folder) for folder in sorted(Path(__file__).parent.glob("format-*"))]


def having(*names):
    """Each of these scenes, with every store that it was played on."""
    found = [path for name in names for path in sorted(Path(__file__).parent.glob(f"format-*/**/scenes/{name}.json"))]
    assert {path.stem for path in found} == set(names)
    here = Path(__file__).parent
    cases = [
        pytest.param(Frozen(at.parents[1]), at.stem, id=f"{at.relative_to(here).parts[0]}-{at.stem}") for at in found
    ]
    return pytest.mark.parametrize(("frozen", "name"), cases)


def restore_upstream(upstream, scene):
    account = upstream.account(scene["key"])
    account.responses |= {kept["response"]["id"]: Kept(**kept) for kept in scene["upstream"]["responses"]}
    account.conversations |= scene["upstream"]["conversations"]
    upstream.learn(scene["history"])


def _tables(store):
    return [name for (name,) in store.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]


def _columns(store, table):
    return dict(store.execute("SELECT name, type FROM pragma_table_info(?)", [table]))
