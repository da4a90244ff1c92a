"""Foldline under test: in this process, or as a real `foldline serve`."""

import asyncio
import contextlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import guard

FOLDLINE = str(Path(sys.executable).with_name("foldline"))
_BASE_URL = re.compile(r"OPENAI_BASE_URL=(http://127\.0\.0\.1:\d+/v1)")


def clean_environment(**extra):
    """This process's environment, without the settings that would point Foldline or a client elsewhere."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("FOLDLINE_", "OPENAI_", "ANTHROPIC_"))
    }
    return {name: value for name, value in inherited.items() if not name.lower().endswith("_proxy")} | extra


async def eventually(condition, seconds=20):
    """Wait until `condition()` is true, and return its value."""
    async with asyncio.timeout(seconds):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value


async def end(process):
    """SIGTERM, and SIGKILL if that takes too long."""
    with contextlib.suppress(ProcessLookupError):
        process.terminate()
    try:
        await asyncio.wait_for(process.wait(), 10)
    except TimeoutError:
        process.kill()
        await process.wait()


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str


async def run_program(*command, env=None, cwd=None):
    """Run a program to its end, while this process's servers go on answering."""
    pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*map(str, command), env=env or clean_environment(), cwd=cwd, **pipes)
    try:
        stdout, stderr = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    guard.watch(stderr.decode())
    return Finished(process.returncode, stdout.decode(), stderr.decode())


async def run_foldline(*arguments, **options):
    return await run_program(FOLDLINE, *arguments, **options)


@dataclass
class Served:
    process: asyncio.subprocess.Process
    stdout: Path
    stderr: Path
    url: str = ""

    async def kill(self):
        """As `kill -9`."""
        self.process.kill()
        await self.process.wait()

    async def stop(self):
        """SIGTERM; returns the exit code."""
        if self.process.returncode is None:
            self.process.terminate()
        return await self.process.wait()


@contextlib.asynccontextmanager
async def served(upstream_url, folder, *arguments, env=None):
    """A real `foldline serve` on a free port. Its output goes to files in `folder`."""
    stdout, stderr = folder / "stdout", folder / "stderr"
    command = [FOLDLINE, "serve", "--upstream", upstream_url, "--port", "0", *map(str, arguments)]
    with stdout.open("wb") as out, stderr.open("wb") as err:
        process = await asyncio.create_subprocess_exec(
            *command, stdout=out, stderr=err, env=clean_environment(**env or {})
        )
    guard.watch(stderr)
    server = Served(process, stdout, stderr)
    try:
        await eventually(lambda: process.returncode is not None or _BASE_URL.search(stdout.read_text()), 60)
        assert process.returncode is None, stderr.read_text()
        server.url = _BASE_URL.search(stdout.read_text())[1]
        yield server
    finally:
        await end(process)
