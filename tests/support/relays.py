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
    running = set()  # the loop holds tasks weakly, and one whose reading is paused has no other owner

    def accept(reader, writer):
        running.add(task := asyncio.create_task(handler(reader, writer)))
        task.add_done_callback(running.discard)

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    with contextlib.closing(server):
        yield server.sockets[0].getsockname()[1]
