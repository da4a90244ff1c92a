"""Every test here that starts a proxy ends with the same check, `aftermath`. A hang meets pytest's timeout.

A test goes straight to one process. `also_through(way, **parameters)` repeats its cases that have those parameters
through mitmproxy ("intercepted"), or through two workers that take its requests in turn ("workers").
"""

import asyncio
import signal
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import aiohttp
import pytest

from tests.faults import checks
from tests.faults.effort import LONG
from tests.faults.nursery import Nursery
from tests.faults.workers import in_turns
from tests.support import guard

# mitmproxy can't be installed on Python 3.11, so there is nothing to skip.
_WAYS = ("intercepted", "workers") if find_spec("mitmproxy") else ("workers",)


def pytest_generate_tests(metafunc):
    if named := {mark.args[0] for mark in metafunc.definition.iter_markers("also_through")}:
        metafunc.parametrize("way", ["direct", *(way for way in _WAYS if way in named)])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_asked_for(item)])
    items[:] = filter(_is_asked_for, items)


def _is_asked_for(item):
    marks = list(item.iter_markers("also_through"))
    if not marks or (given := item.callspec.params)["way"] == "direct":
        return True
    return any(mark.args[0] == given["way"] and mark.kwargs.items() <= given.items() for mark in marks)


def pytest_itemcollected(item):
    if LONG and Path(__file__).parent in item.path.parents:
        item.add_marker(pytest.mark.timeout(7_200))


@dataclass
class Aftermath:
    stores: set = field(default_factory=set)  # a test that damages one takes it out
    tasks: set = field(default_factory=set)  # those that idle proxies run


@pytest.fixture
async def aftermath():
    """Once all is closed: no socket or task is left, nothing was raised unforeseen, and each store verifies."""
    state, sockets, unhandled = Aftermath(), checks.open_sockets(), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
    yield state
    assert not await checks.drained(checks.own_tasks)
    assert not await checks.drained(lambda: checks.open_sockets() - sockets)
    assert not unhandled
    for store in state.stores:
        assert checks.store_faults(store) == []


@pytest.fixture
def upstream(aftermath, upstream):
    """Named after `aftermath`, so that it closes before the check."""
    return upstream


@pytest.fixture
def way():
    return "direct"


@pytest.fixture
def agent(agent, way):
    async def with_a_connection_for_each_request(*arguments, **options):
        client = await agent(*arguments, **options)
        await client.session.close()
        client.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        return client

    return with_a_connection_for_each_request if way == "workers" else agent


@pytest.fixture
def proxy(proxy, way, upstream, aftermath, stack, tmp_path, request, monkeypatch):
    """As the usual one. When its clients have gone, and before it stops, it must hold nothing of theirs."""

    if way == "workers":
        serve = request.getfixturevalue("serve")

        def two_workers(window=8_000):
            upstream.window = upstream.window or window
            return serve("--window", window)

        return two_workers
    if way == "intercepted":
        from tests.intercept.door import intercepted

        monkeypatch.setattr("foldline.server.app.serving", intercepted)

    async def is_idle(started):
        assert not await checks.drained(lambda: checks.own_tasks() - aftermath.tasks)
        assert not await checks.drained(lambda: started.upstream.session.connector._acquired)

    async def start(**options):
        before = checks.own_tasks()
        started = await proxy(**options)
        aftermath.tasks |= checks.own_tasks() - before
        aftermath.stores.add(options.get("store", str(tmp_path / "store.db")))
        stack.push_async_callback(is_idle, started)
        return started

    return start


@pytest.fixture(scope="session")
def nursery():
    if sys.platform != "linux":
        pytest.skip("these processes are watched and limited through Linux's /proc and prlimit")
    with Nursery() as started:
        yield started


@pytest.fixture
def serve(nursery, way, upstream, aftermath, stack, tmp_path, tmp_path_factory):
    """`await serve(*arguments)` starts a real `foldline serve`, which a test may limit or kill."""

    async def start(*arguments, stderr=None, in_turn=True):
        folder, store = tmp_path_factory.mktemp("serve"), str(tmp_path / "store.db")
        arguments = ("--upstream", upstream.url, "--port", 0, "--store", store, "--grace", 0.1, *arguments)
        arguments += ("--workers", 2) if way == "workers" else ()
        started = await nursery.serve(arguments, folder / "stdout", stderr or folder / "stderr")
        stack.push_async_callback(started.signal, signal.SIGTERM)
        aftermath.stores.add(store)
        guard.watch(started.stderr)
        if way == "workers" and in_turn:
            started.url = await stack.enter_async_context(in_turns(started))
        return started

    return start
