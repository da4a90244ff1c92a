"""Every test here that starts a proxy ends with the same check, `aftermath`. A hang meets pytest's timeout."""

import asyncio
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.faults import checks
from tests.faults.effort import LONG
from tests.faults.nursery import Nursery
from tests.support import guard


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
def proxy(proxy, aftermath, stack, tmp_path):
    """As the usual one. When its clients have gone, and before it stops, it must hold nothing of theirs."""

    async def is_idle(started):
        assert not await checks.drained(lambda: checks.own_tasks() - aftermath.tasks)
        assert not await checks.drained(lambda: started.engine.services.upstream.session.connector._acquired)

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
def serve(nursery, upstream, aftermath, stack, tmp_path, tmp_path_factory):
    """`await serve(*arguments)` starts a real `foldline serve`, which a test may limit or kill."""

    async def start(*arguments, stderr=None):
        folder, store = tmp_path_factory.mktemp("serve"), str(tmp_path / "store.db")
        arguments = ("--upstream", upstream.url, "--port", 0, "--store", store, "--grace", 0.1, *arguments)
        started = await nursery.serve(arguments, folder / "stdout", stderr or folder / "stderr")
        stack.push_async_callback(started.signal, signal.SIGTERM)
        aftermath.stores.add(store)
        guard.watch(started.stderr)
        return started

    return start
