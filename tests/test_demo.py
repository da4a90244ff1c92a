"""`foldline demo`, as a user runs it."""

import asyncio
import re
import signal

import aiohttp
import pytest

from foldline.store import open_store
from foldline.store.tables import CONVERSATIONS
from tests.support.proxies import FOLDLINE, clean_environment, run_foldline


async def test_the_agent_overflows_alone_and_finishes_through_foldline(tmp_path):
    kept = tmp_path / "my demo.db"
    finished = await run_foldline("demo", "--store", kept, "--show-checkpoint")
    assert (finished.code, finished.stderr) == (0, "")
    report, checkpoint = finished.stdout.split("as the model got it:")
    assert "simulated" in report
    stopped = re.search(r"Without Foldline: stopped at step (\d+) with context_length_exceeded", report)
    steps, compactions, peak = re.search(
        r"finished in (\d+) steps, with (\d+) compactions and at most (\S+)", report
    ).groups()
    assert int(stopped[1]) < int(steps)
    assert int(peak.replace(",", "")) < 4000
    assert "The model recalled it" in report
    assert "billing/tax.py" in checkpoint and "foldline_recall" in checkpoint
    assert checkpoint.endswith(f"foldline list --store '{kept}'\n")

    store = open_store(str(kept), create=False)
    [conversation] = CONVERSATIONS.select(store.database, "TRUE")
    store.close()
    assert conversation.compactions == int(compactions) == report.count(" compacted") >= 2


@pytest.mark.parametrize(
    ("shell", "stop"), [("", signal.SIGINT), ("trap '' INT;", signal.SIGTERM)], ids=["foreground", "background"]
)
async def test_the_dashboard_stays_open_until_stopped_and_nothing_is_left_behind(tmp_path, shell, stop):
    """A script's `&` starts its command with SIGINT ignored."""
    places = dict.fromkeys(("HOME", "XDG_DATA_HOME", "TMPDIR"), str(tmp_path))
    environment = clean_environment(**places, FOLDLINE_STORE=str(tmp_path / "real.db"))
    process = await asyncio.create_subprocess_exec(
        "sh", "-c", f'{shell} exec "$0" demo --ui', FOLDLINE, stdout=asyncio.subprocess.PIPE, env=environment
    )
    try:
        await process.stdout.readuntil(b"until Ctrl-C: ")
        url = (await process.stdout.readline()).decode().strip()
        async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
            assert "simulated-model" in await (await session.get(url)).text()
    finally:
        process.send_signal(stop)
        try:
            code = await asyncio.wait_for(process.wait(), 20)
        except TimeoutError:
            process.kill()
            code = await process.wait()
    assert (code, list(tmp_path.iterdir())) == (0, [])


async def test_an_unusable_store_is_one_line(tmp_path):
    finished = await run_foldline("demo", "--store", tmp_path)
    assert finished.code != 0
    [line] = finished.stderr.splitlines()
    assert str(tmp_path) in line
