"""The guard that ends every test sees each kind of hidden fault, wherever the proxy runs."""

import sqlite3
import sys
from contextlib import closing

import pytest

from tests.support.guard import Guard
from tests.support.proxies import run_program

_REPORT = """
from foldline import faults, logs
logs.configure()
try:
    1 / 0
except Exception as error:
    faults.report("anything_failed", error, conversation="c")
"""


def parts(found):
    return {line.partition(":")[0] for line in found}


@pytest.mark.expects_fault("store")
@pytest.mark.parametrize("where", ["proxy", "serve"])
async def test_a_store_fault_behind_a_good_answer_is_seen(proxy, serve, agent, tmp_path, where):
    guard, running = Guard(), await (proxy() if where == "proxy" else serve())
    with closing(sqlite3.connect(tmp_path / "store.db")) as store:
        store.execute("DROP TABLE links")
    await (await agent(running.url, "chain")).step()
    assert parts(guard.faults()) == {"store"}


@pytest.mark.parametrize("script", [_REPORT, "1 / 0"], ids=["reported", "uncaught"])
async def test_an_exception_in_another_process_is_seen_unless_expected(script):
    for expected, seen in ((["store"], {"foldline"}), (["foldline"], set())):
        guard = Guard()
        await run_program(sys.executable, "-c", script)
        assert parts(guard.faults(expected)) == seen
