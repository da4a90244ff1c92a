"""Take a message to a hook, by a signed POST or by running its command, and bring back a bounded reply."""

import asyncio
import base64
import hmac
import os
import signal
import time
import uuid
from contextlib import suppress
from subprocess import DEVNULL
from typing import cast

import aiohttp

from foldline.policy.hook import Hook

_LONGEST_REPLY = 64 * 1024
_ENVIRONMENT = ("PATH", "HOME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")


class HookError(Exception):
    """Its message is safe to log and to show the client."""


async def deliver(hook: Hook, message: bytes, session: aiohttp.ClientSession) -> bytes:
    if hook.url:
        return await _post(hook.url, hook.signing_key(), message, session)
    return await _run(hook, message)


def _bounded(reply: bytearray) -> bytes:
    if len(reply) > _LONGEST_REPLY:
        raise HookError(f"its reply is longer than {_LONGEST_REPLY} bytes")
    return bytes(reply)


async def _post(url: str, key: bytes, message: bytes, session: aiohttp.ClientSession) -> bytes:
    """Signed as Standard Webhooks specifies."""
    message_id, now = f"msg_{uuid.uuid4().hex}", str(int(time.time()))
    signature = hmac.digest(key, f"{message_id}.{now}.".encode() + message, "sha256")
    headers = {
        "content-type": "application/json",
        "accept-encoding": "identity",
        "webhook-id": message_id,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    reply = bytearray()
    async with session.post(url, data=message, headers=headers, allow_redirects=False) as response:
        if not 200 <= response.status < 300:
            raise HookError(f"HTTP status {response.status}")
        while len(reply) <= _LONGEST_REPLY and (chunk := await response.content.readany()):
            reply += chunk
    return _bounded(reply)


class _Output(asyncio.SubprocessProtocol):
    """Used in place of asyncio's Process, whose wait() hangs for as long as any grandchild holds the pipe."""

    def __init__(self) -> None:
        self.reply = bytearray()
        self.ended, self.exited = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.reply += data[: _LONGEST_REPLY + 1 - len(self.reply)]
        if len(self.reply) > _LONGEST_REPLY:
            self.ended.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.ended.set()

    def process_exited(self) -> None:
        self.exited.set()


async def _run(hook: Hook, message: bytes) -> bytes:
    process, output = await asyncio.get_running_loop().subprocess_exec(
        _Output,
        hook.program,
        *hook.command[1:],
        cwd=hook.folder,
        env={name: os.environ[name] for name in _ENVIRONMENT if name in os.environ},
        stderr=DEVNULL,
        start_new_session=True,
    )
    try:
        stdin = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
        if not stdin.is_closing():  # a hook need not read its input
            stdin.write(message + b"\n")
            stdin.close()
        await output.ended.wait()
        reply = _bounded(output.reply)
        await output.exited.wait()
    except BaseException:
        with suppress(OSError):
            os.killpg(process.get_pid(), signal.SIGKILL)
            await asyncio.wait_for(output.exited.wait(), 1)
        raise
    finally:
        process.close()
    if status := process.get_returncode():
        raise HookError(f"exit status {status}")
    return reply
