"""Passing connections on, byte for byte."""

import asyncio
import contextlib


async def splice(near, far):
    async def pump(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()

    await asyncio.gather(pump(near[0], far[1]), pump(far[0], near[1]))


@contextlib.asynccontextmanager
async def listening(handler):
    server = await asyncio.start_server(handler, "127.0.0.1", 0)
    with contextlib.closing(server):
        yield server.sockets[0].getsockname()[1]
