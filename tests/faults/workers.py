"""A way into `foldline serve --workers 2` on which the workers take turns. The kernel would favour one."""

import asyncio
import contextlib
import itertools
import os
import signal

from yarl import URL

from tests.support.relays import listening, splice


@contextlib.asynccontextmanager
async def in_turns(server):
    """Yields a base URL. Each connection to it is accepted by one worker while the other is paused."""
    workers, shared_port, lock = server.workers(), URL(server.url).port, asyncio.Lock()
    assert len(workers) == 2
    others = itertools.cycle(workers)

    async def connect(*near):
        async with lock:
            os.kill(other := next(others), signal.SIGSTOP)
            try:
                far = await _accepted(shared_port)
            finally:
                os.kill(other, signal.SIGCONT)
        await splice(near, far)

    async with listening(connect) as port:
        yield f"http://127.0.0.1:{port}/v1"


async def _accepted(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"HEAD /healthz HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n")
    await reader.readuntil(b"\r\n\r\n")
    return reader, writer
