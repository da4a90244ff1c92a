"""What an operator can do and see: the commands, and the bytes of the store that the `proxy` fixture uses."""

import asyncio
import json

import structlog
from typer.testing import CliRunner

from foldline.cli.main import app
from foldline.errors import ConfigError
from tests.support.disk import readable_bytes


class Operator:
    """Runs the commands in this process, on the store in one folder."""

    def __init__(self, folder):
        self.path = folder / "store.db"

    async def run(self, *arguments):
        """The command's JSON."""
        arguments = [*arguments, "--json", "--store", str(self.path)]
        with structlog.testing.capture_logs():  # or a proxy in this process would log into the command's output
            result = await asyncio.to_thread(CliRunner().invoke, app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    async def export(self, conversation, *flags):
        """The exported text, or "" where there is nothing to export."""
        try:
            return json.dumps(await self.run("export", conversation, *flags))
        except ConfigError:
            return ""

    async def usage(self):
        return (await self.run("usage"))["total"]

    def finds(self, *texts):
        """Those of the texts that are in the store's file or its write-ahead log."""
        held = readable_bytes(self.path.parent)
        return [text for text in texts if text.encode() in held]
