"""What must hold after any fault."""

import asyncio
import gc
import json
from pathlib import Path

from prometheus_client import REGISTRY
from typer.testing import CliRunner

import foldline
from foldline.cli.main import app

_PACKAGE = Path(foldline.__file__).parent
_OWN_CODE = tuple(
    str(_PACKAGE / name) for name in ("server", "responses", "engine", "compaction", "state", "upstream", "store")
)


def command(*arguments):
    """Runs a `foldline` command in this process, which spares each test the imports."""
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def store_faults(location):
    return json.loads(command("verify", "--json", "--store", location).stdout)["faults"]


def faults_counted(part):
    return REGISTRY.get_sample_value("foldline_faults_total", {"part": part}) or 0


def assert_clear_error(reply, code, status=None):
    """In the API's shape, as a body or as an event."""
    assert not reply.ok
    assert reply.error, (reply.status, reply.raw[-300:])
    assert reply.error["code"] == code
    assert reply.error["message"] and reply.error["type"]
    assert status in (None, reply.status)


def open_sockets():
    gc.collect(0)
    links = (_target(path) for path in Path("/proc/self/fd").glob("*"))
    return {link for link in links if link.startswith("socket:")}


def _target(path):
    try:
        return str(path.readlink())
    except FileNotFoundError:
        return ""


def own_tasks():
    """The tasks that are waiting somewhere in Foldline's doors or engine."""
    waiting = asyncio.all_tasks() - {asyncio.current_task()}  # Python 3.12.1 crashes on a running one's `cr_await`
    return {task for task in waiting if any(name.startswith(_OWN_CODE) for name in _files(task.get_coro()))}


def _files(coroutine):
    while code := getattr(coroutine, "cr_code", None):
        yield code.co_filename
        coroutine = coroutine.cr_await


async def drained(leftovers, seconds=15):
    """What `leftovers()` still gives after a fair wait."""
    for _ in range(seconds * 100):
        if not leftovers():
            break
        await asyncio.sleep(0.01)
    return leftovers()
