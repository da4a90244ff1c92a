"""Times the commands and the dashboard on a large invented store: python -m tests.console.scale [EMPTY_STORE]"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from foldline.console.dashboard import dashboard
from foldline.store import open_store
from tests.console.invented import invent
from tests.store import samples
from tests.support.proxies import FOLDLINE

CONVERSATIONS, TURNS, LONG = 100_000, 20_000, "ab" * 8


def fill(store):
    for thousand in range(0, CONVERSATIONS, 1_000):
        batch = []
        for n in range(thousand, thousand + 1_000):
            id, at = samples.digest(n).hex()[:16], time.time() - 25 * (CONVERSATIONS - n)
            owner = {"root": id, "account": samples.digest(n % 50).hex(), "model": f"model-{n % 3}"}
            batch.append(samples.conversation(id, label=f"job-{n}", created_at=at, updated_at=at, **owner))
            batch.append(samples.turn(id, conversation=id, at=at, digest=samples.digest(n), input_tokens=900, **owner))
        store.commit(batch)
    return invent(store, LONG, TURNS, text="a line of a tool's output\n" * 40)


async def time_pages(store, window):
    app = web.Application()
    app.add_subapp("/ui/", dashboard(store, "token"))
    async with TestClient(TestServer(app)) as client:
        await client.get("/ui/?token=token")
        for path in (
            "",
            "?q=nothing",
            "?q=ничего+job",
            f"conversations/{LONG}",
            f"conversations/{LONG}/history",
            f"conversations/{LONG}/history?q=nothing",
            f"conversations/{LONG}/history/7",
            f"checkpoints/{window}",
        ):
            seconds = []
            for _ in range(5):
                start = time.perf_counter()
                response = await client.get(f"/ui/{path}", raise_for_status=True)
                size = len(await response.read())
                seconds.append(time.perf_counter() - start)
            print(f"{statistics.median(seconds):6.2f} s  /ui/{path} ({size // 1000} kB)")


def time_command(location, *command, runs=5):
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        subprocess.run([FOLDLINE, *command, "--store", location], check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    print(f"{statistics.median(seconds):6.2f} s  foldline {' '.join(command)}")


def main(location):
    with closing(open_store(location)) as store:
        if store.database.rows("SELECT id FROM conversations LIMIT 1"):
            sys.exit("This needs an empty store.")
        window = fill(store)
        if "://" in location:
            store.database.run("ANALYZE")  # as autovacuum would have by now
        asyncio.run(time_pages(store, window))
    for command in (["list"], ["list", "nothing"], ["usage"], ["show", LONG], ["diff", LONG], ["export", LONG]):
        time_command(location, *command)
    time_command(location, "verify", runs=1)
    time_command(location, "forget", "job-7", "--yes", runs=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else f"{folder}/store.db")
