"""Freezes what the installed Foldline writes. At each release that has a new store format, run:

    python -m tests.compat.freeze tests/compat/format-N

The tests take up every such folder. One that exists is never written again. `format-1` is from commit dd22f7e, and
`format-2` from cf2c97c.
"""

import asyncio
import contextlib
import copy
import dataclasses
import json
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

from tests.behaviour import helpers
from tests.compat import identities
from tests.compat.frozen import CODE, MCP_SECRETS, RULES, STORE_KEY, UPSTREAM, at_frozen_address
from tests.support import items
from tests.support.agent import Agent
from tests.support.proxies import eventually, served
from tests.support.upstream import FakeUpstream

MCP = {
    "type": "mcp",
    "server_label": "wiki",
    "server_url": "https://wiki.example/mcp",
    "authorization": MCP_SECRETS[0],
    "headers": {"x-wiki-key": MCP_SECRETS[1]},
}


class Stage:
    """A fake upstream, a store, and the scenes that clients have played on them."""

    def __init__(self, upstream, stack, scratch):
        self.upstream, self.stack, self.scratch = upstream, stack, scratch
        self.store, self.scenes = scratch / "store.db", {}

    @contextlib.asynccontextmanager
    async def proxy(self, window, policy, env=None):
        self.settings, self.upstream.window = {"window": window, "policy": policy}, window
        (path := self.scratch / "policy.toml").write_text(policy)
        async with served(
            UPSTREAM, self.scratch, "--store", self.store, "--window", window, "--policy", path, env=env
        ) as server:
            self.url = server.url
            yield

    async def client(self, name, transport="history", **options):
        self.upstream.summarise = lambda call: f"The frozen summary of {name}: parts were read. Next: carry on."
        return await self.stack.enter_async_context(Agent(self.url, transport, key=f"sk-{name}", seed=name, **options))

    async def compacted(self, name, transport="history", **options):
        """A client that is past one checkpoint, whose memory holds an unresolved error."""
        client = await self.client(name, transport, **options)
        await helpers.fail_a_check(client, self.upstream)
        await helpers.until_compacted(client, self.upstream)
        assert helpers.ERROR in helpers.checkpoint_in(self.upstream.turns[-1])
        return client

    def keep(self, name, client, **more):
        account, reply = self.upstream.account(client.key), client.replies[-1]
        state = {field: getattr(client, field) for field in ("transport", "key", "headers", "fields", "history")}
        state |= {"previous": client.previous, "conversation": client.conversation}
        seen = {"conversation_id": helpers.conversation_of(reply), "window_id": helpers.window_of(reply)}
        newest = list(account.responses.values())[-2:] if client.transport == "chain" else []
        held = {"responses": list(map(dataclasses.asdict, newest)), "conversations": account.conversations}
        given = {"given": self.upstream.turns[-1].items, "summary": self.upstream.summarise(None), "upstream": held}
        self.scenes[name] = copy.deepcopy(self.settings | state | seen | given | more)

    def save(self, folder):
        (folder / "scenes").mkdir(parents=True)
        for name, scene in self.scenes.items():
            write(folder / "scenes" / f"{name}.json", scene)
        assert not self.store.with_name("store.db-wal").exists()
        shutil.copyfile(self.store, folder / "store.sqlite")

    def has_draft(self):
        with contextlib.closing(sqlite3.connect(self.store)) as store:
            return store.execute("SELECT 1 FROM drafts WHERE length(material)").fetchone()


async def draft(stage):
    client = await stage.client("draft")
    await client.send(*items.history(13, helpers.STEP))
    await client.step(20)
    await eventually(stage.has_draft)
    assert helpers.window_of(client.replies[-1]) == "0"
    stage.keep("draft", client)


async def checkpoints(stage):
    for transport in ("chain", "conversation"):
        stage.keep(transport, await stage.compacted(transport, transport))
    scope = {"openai-organization": "org-1", "openai-project": "proj_1"}
    stage.keep("tenant", await stage.compacted("tenant", headers=scope, user="user-1", safety_identifier="safe-1"))
    stage.keep("mcp", await stage.compacted("mcp", tools=[items.SHELL, MCP]))

    client = await stage.compacted("history")
    shared = list(client.history)
    await client.grow(2, 20)
    stage.keep("history", client)
    client.history = shared
    await client.ask("Try another way.")
    await helpers.until_compacted(client, stage.upstream)
    stage.keep("fork", client)


async def recalls(stage):
    for name, transport in (("recall", "history"), ("disguised", "chain"), ("chat", "chat"), ("messages", "messages")):
        client = await stage.compacted(name, transport)
        rounds = (
            [items.assistant("One moment."), helpers.recall_call("ledger")],
            items.function_call("shell", command="ls"),
        )
        stage.upstream.queue(*rounds)
        reply = await client.step(20)
        assert helpers.recalled(stage.upstream.turns[-1])
        stage.keep(name, client, shown=reply.response)


async def working(stage):
    """The checkpoint shows a file of instructions, and the code in hand."""
    client = await stage.client("working")
    stage.upstream.queue(*(items.function_call("shell", command=f"cat {path}") for path in ("AGENTS.md", "app.py")))
    await client.step()
    await client.step(output=RULES)
    stage.upstream.queue(items.function_call("shell", command="pytest tests/test_ledger.py"))
    await client.step(output=CODE)
    stage.upstream.script, usual = lambda call: items.function_call("shell", command="make"), stage.upstream.script
    await client.step(output=f"Exit code: 1\n{helpers.ERROR}")
    await helpers.until_compacted(client, stage.upstream)
    stage.upstream.script = usual
    assert all(text in helpers.checkpoint_in(stage.upstream.turns[-1]) for text in (RULES, CODE, helpers.ERROR))
    stage.keep("working", client)


async def background(stage):
    """A response that ended upstream, and that nobody has fetched."""
    client = await stage.compacted("background", "chain")
    new = [items.function_output(call, "ok") for call in client.open_calls]
    client.previous = (await client.send(*new, check=False, background=True, stream=False)).body["id"]
    response = stage.upstream.turns[-1].response
    await eventually(lambda: response["status"] == "completed")
    client.history += new + response["output"]
    stage.keep("background", client)


async def sealed(stage):
    """The client has given up its history for one item."""
    stage.upstream.compaction_trigger = False
    client = await stage.compacted("sealed")
    await client.finish()
    client.history = (await client.send(helpers.TRIGGER)).output
    assert client.history[0]["encrypted_content"].startswith("foldline")
    await client.ask("Carry on.")
    stage.keep("sealed", client)


async def play(stage):
    """Returns the conversation that each of the table's callers opened."""
    async with stage.proxy(8_000, "[defaults]\nbackground = true"):
        await draft(stage)
    async with stage.proxy(helpers.WINDOW, helpers.IN_ORDER):
        for scenes in (checkpoints, recalls, working, background, sealed):
            await scenes(stage)
    async with stage.proxy(helpers.WINDOW, identities.GATEWAY):
        return [await identities.conversation_opened_by(stage.url, caller) for caller in identities.CALLERS]


async def freeze(folder, scratch):
    async with FakeUpstream() as upstream, at_frozen_address(upstream), contextlib.AsyncExitStack() as stack:
        opened = await play(stage := Stage(upstream, stack, scratch))
        (scratch / "encrypted").mkdir()
        encrypted = Stage(upstream, stack, scratch / "encrypted")
        async with encrypted.proxy(helpers.WINDOW, helpers.IN_ORDER, {"FOLDLINE_STORE_KEY": STORE_KEY}):
            encrypted.keep("encrypted", await encrypted.compacted("encrypted", "chain"))
    accounts = identities.accounts_of(stage.store, opened)
    callers = [caller | {"account": account} for caller, account in zip(identities.CALLERS, accounts, strict=True)]
    table = {"callers": callers, "account": accounts[1], "items": identities.hashed(accounts[1], identities.ITEMS)}
    for scene in stage.scenes.values():
        [scene["account"]] = identities.accounts_of(stage.store, [scene["conversation_id"]])
    stage.save(folder)
    encrypted.save(folder / "encrypted")
    write(folder / "identities.json", table, indent=1)
    write(folder / "usage.json", identities.report(stage.store, "usage"), indent=1)


def write(path, value, indent=None):
    path.write_text(json.dumps(value, indent=indent) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(freeze(Path(sys.argv[1]), Path(temporary)))
