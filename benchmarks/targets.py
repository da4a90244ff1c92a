"""The processes under measurement. Each case gets fresh ones, with a fresh store and default logging."""

import asyncio
import os
import re
import shlex
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.client import BenchmarkError

FOLDLINE = str(Path(sys.executable).with_name("foldline"))
# The key must look real: beside a placeholder, each new value of an unknown header makes another account.
_HEADERS = {"authorization": "Bearer sk-bench-7f3a9c41d2e85b60a7c3f19e4d8b2a65", "content-type": "application/json"}
_PEER_THRESHOLD = 100 / 128  # of the window: where the peer is told to compact
_START_SECONDS = 60


@dataclass
class Target:
    url: str
    session: aiohttp.ClientSession
    pid: int | None = None  # None for a direct call, or a peer given by URL
    ready_ms: float | None = None
    is_foldline: bool = False
    folder: str = ""  # holds its SQLite store
    replica: Callable | None = None  # starts another process on that store

    def megabytes(self, field="VmRSS"):
        return sum(int(re.search(rf"{field}:\s*(\d+)", text)[1]) for text in self._of_processes("status")) / 1024

    def cpu_ms(self):
        """Less disturbed by a busy machine than the clock is."""
        times = [text.rpartition(")")[2].split()[11:13] for text in self._of_processes("stat")]
        return 1_000 * sum(int(user) + int(system) for user, system in times) / os.sysconf("SC_CLK_TCK")

    def store_bytes(self):
        with closing(sqlite3.connect(f"{self.folder}/store.db")) as store:
            return store.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]

    def _of_processes(self, name):
        """Its own file of this name in /proc, and those of its workers."""
        if not self.pid:
            return []
        workers = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        return [Path(f"/proc/{pid}/{name}").read_text() for pid in (self.pid, *workers)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@asynccontextmanager
async def _running(command, port, **variables):
    """Yields the process id, and the milliseconds until it first answered."""
    environment = {name: value for name, value in os.environ.items() if not re.search(r"(?i)^foldline_|_proxy$", name)}
    environment |= variables
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = await asyncio.create_subprocess_exec(*map(str, command), stdout=log, stderr=log, env=environment)
        try:
            while not await _answers(f"http://127.0.0.1:{port}/healthz"):
                if process.returncode is not None or time.perf_counter() - started > _START_SECONDS:
                    log.seek(0)
                    raise BenchmarkError(f"{command[0]} did not start: {log.read().decode()[-300:]}")
                await asyncio.sleep(0.01)
            yield process.pid, 1_000 * (time.perf_counter() - started)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


async def _answers(url):
    with suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", url):
            return True
    return False


def new_session(**options):
    return aiohttp.ClientSession(headers=_HEADERS, connector=aiohttp.TCPConnector(limit=0), **options)


def upstream(port):
    return _running([sys.executable, "-m", "benchmarks.upstream", port], port)


@asynccontextmanager
async def direct(origin, case):
    async with new_session() as session:
        yield Target(f"{origin}/v1", session)


@asynccontextmanager
async def foldline(origin, case, folder=None):
    async with AsyncExitStack() as stack:
        folder, port = folder or stack.enter_context(tempfile.TemporaryDirectory()), free_port()
        store = stack.enter_context(_postgres()).new_database() if case.postgres else f"{folder}/store.db"
        options = ["--upstream", f"{origin}/v1", "--port", port, "--store", store, "--window", case.window]
        command = [FOLDLINE, "intercept" if case.intercepts else "serve", *options, *case.options]
        pid, ready_ms = await stack.enter_async_context(_running(command, port, XDG_DATA_HOME=folder))
        own = f"http://127.0.0.1:{port}"
        session = await stack.enter_async_context(new_session(proxy=own if case.intercepts else None))
        replica = partial(foldline, origin, case, folder)
        yield Target(f"{origin if case.intercepts else own}/v1", session, pid, ready_ms, True, folder, replica)


def _postgres():
    """The tests' throwaway server, which runs without fsync."""
    import pytest

    from tests.store.postgres import PostgresServer

    try:
        return PostgresServer()
    except pytest.skip.Exception as missing:
        raise BenchmarkError(missing.msg) from None


@asynccontextmanager
async def peer(given, origin, case):
    """CliffCompaction: its program, or the base URL of one that already points at this upstream."""
    if given.startswith("http"):
        async with new_session() as session:
            yield Target(given.rstrip("/"), session)
        return
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", port, "--threshold", int(case.window * _PEER_THRESHOLD)]
    upstreams = ["--openai-upstream", origin, "--anthropic-upstream", origin]
    async with (
        _running([*shlex.split(given), "serve", *options, *upstreams], port) as started,
        new_session() as session,
    ):
        yield Target(f"http://127.0.0.1:{port}/v1", session, *started)


def help_ms():
    started = time.perf_counter()
    subprocess.run([FOLDLINE, "--help"], check=True, capture_output=True)
    return 1_000 * (time.perf_counter() - started)
