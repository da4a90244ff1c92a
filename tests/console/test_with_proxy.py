"""The commands, on stores that a running proxy writes."""

import asyncio
import json

import aiohttp
import pytest

from foldline.errors import ConfigError
from tests.store.postgres import PASSWORD, PostgresServer
from tests.support import items
from tests.support.agent import TRANSPORTS
from tests.support.disk import readable_bytes
from tests.support.proxies import run_foldline
from tests.support.responses import Item

WITHOUT_RECALL = "[defaults]\nrecall = false\nbackground = false\n"


def meaning(history):
    return [Item.of(item).fingerprint for item in history]


async def until_compacted(client, store, count=1, **step):
    while store.database.rows("SELECT COUNT(*) FROM checkpoints")[0][0] < count:
        assert len(client.replies) < 100
        await client.step(**{"tokens": 700} | step)


async def accepted(agent, upstream, body):
    """By the strict upstream itself, with no proxy."""
    direct = await agent(upstream.url)
    return (await direct.request("POST", "/responses", body)).ok


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_what_is_shown_is_what_happened(proxy, agent, upstream, cli, store, recorded, transport):
    client = await agent((await proxy()).url, transport, headers={"x-foldline-conversation": "nightly"})
    await until_compacted(client, store, 2)
    id = await recorded(client)
    shown = await cli.json("show", "nightly")
    assert (shown["id"], shown["turns"], shown["compactions"]) == (id, len(client.replies), 2)
    assert shown["input_tokens"] == sum(reply.response["usage"]["input_tokens"] for reply in client.replies)
    assert shown["own_tokens"] == (await cli.json("usage"))["total"]["own_tokens"] > 0
    assert shown["checkpoints"][1]["previous"] in (await cli.run("show", id)).stdout

    exported = await cli.run("export", id)
    history = json.loads(exported.stdout)["input"]
    asked = len(client.history) - len(client.replies[-1].output)
    assert len(history) in (asked, len(client.history))
    assert (meaning(history), exported.stderr) == (meaning(client.history[: len(history)]), "")
    assert await accepted(agent, upstream, await cli.json("export", id, "--compacted"))
    assert await cli.json("verify") == {"ok": True, "faults": []}


async def test_diff_shows_the_request_before_and_after(proxy, agent, upstream, cli, store, recorded):
    client = await agent((await proxy(policy=WITHOUT_RECALL)).url)
    await until_compacted(client, store, 2)
    diff = await cli.json("diff", await recorded(client))
    earlier, sent = ([Item.of(item).text for item in call.body["input"]] for call in upstream.turns[-2:])
    assert [entry["text"] for entry in diff["after"]] == sent
    assert [entry["text"] for entry in diff["before"]][: len(earlier)] == earlier
    assert [diff["before"][0]["fate"], diff["before"][1]["fate"], diff["before"][-1]["fate"]] == [
        "kept",
        "folded",
        "kept",
    ]
    assert [entry["fate"] for entry in diff["after"][:2]] == ["kept", "written"]


@pytest.mark.parametrize("redact", ["", "redact = ['sk-[a-z]+']"])
async def test_a_cut_step_is_exported_as_it_was_sent(proxy, agent, upstream, cli, store, recorded, redact):
    client = await agent((await proxy(policy=WITHOUT_RECALL + redact)).url, "chain")
    await client.grow(3)
    await client.step(output="sk-secret " + items.filler(20_000))
    await client.grow(1, tokens=10)
    await client.finish()
    id = await recorded(client)
    assert (await cli.json("diff", id))["after"][-1]["fate"] == "cut"
    exported = await cli.run("export", id, "--compacted")
    body = json.loads(exported.stdout)
    given = [*upstream.turns[-1].items, *client.replies[-1].output]
    exported_text, given_text = (
        [Item.of(item).text for item in side if item["type"] != "reasoning"] for side in (body["input"], given)
    )
    assert exported_text == [text.replace("sk-secret", "[redacted]") if redact else text for text in given_text]
    assert ("sk-secret" in exported.stdout, "redacts" in exported.stderr) == (not redact, bool(redact))
    assert await accepted(agent, upstream, body)


async def test_an_incomplete_archive_is_called_that(proxy, agent, cli, store, recorded):
    client = await agent((await proxy()).url)
    await client.grow(2)
    with pytest.raises(ConfigError, match="Nothing of this conversation was archived"):
        await cli.run("export", await recorded(client))
    await until_compacted(client, store)
    await client.grow(2, tokens=10)
    assert "without the last 2 of" in (await cli.run("export", await recorded(client))).stderr


@pytest.mark.parametrize("transport", ["history", "chain"])
async def test_without_an_archive_the_checkpoint_is_still_there(
    proxy, agent, upstream, cli, store, recorded, transport
):
    client = await agent((await proxy(policy="[defaults]\narchive = false")).url, transport)
    await until_compacted(client, store)
    id = await recorded(client)
    with pytest.raises(ConfigError, match="Nothing of this conversation was archived"):
        await cli.run("export", id)
    diff = await cli.json("diff", id)
    assert (diff["before"], "not archived" in diff["notes"][0]) == ([], True)
    assert await accepted(agent, upstream, await cli.json("export", id, "--compacted"))


async def test_a_fork_exports_only_its_own_history(proxy, agent, cli, store, recorded):
    url = (await proxy()).url
    parent, fork = await agent(url), await agent(url, seed=1)
    await until_compacted(parent, store)
    fork.history = list(parent.history)
    await parent.step(output="only the parent saw this")
    parent_id = await recorded(parent)
    await fork.step(output="only the fork saw this")
    fork_id = await recorded(parent, fork)
    assert [member["parent"] for member in (await cli.json("show", fork_id))["lineage"]] == ["", parent_id]
    history = (await cli.json("export", fork_id))["input"]
    assert len(history) > 10
    assert meaning(history) == meaning(fork.history[: len(history)])


@pytest.mark.parametrize(("flags", "implementation"), [([], "summary"), (["--reset"], "reset")])
async def test_compact_takes_effect_at_the_next_request(proxy, agent, cli, recorded, flags, implementation):
    client = await agent((await proxy(window=32_000)).url)
    await client.grow(12, tokens=1_200)
    await cli.run("compact", await recorded(client), *flags)
    await client.grow(2, tokens=10)
    [event] = (await cli.json("show", await recorded(client)))["events"]
    assert (event["trigger"], event["implementation"], event["status"]) == ("manual", implementation, "installed")


@pytest.mark.parametrize("whole_account", [False, True])
async def test_forget_leaves_no_byte_while_a_proxy_runs(serve, agent, cli, store, recorded, whole_account):
    url = (await serve("--window", 8_000)).url
    other = await agent(url, "chain", key="sk-other")
    await other.ask("BYSTANDER")
    client = await agent(url, "chain", headers={"x-foldline-conversation": "CONFIDENTIAL"})
    await client.ask("CONFIDENTIAL task")
    await until_compacted(client, store, output="CONFIDENTIAL\n" + items.filler(700))
    doomed = store.conversation(await recorded(client, other))
    await client.step(output="CONFIDENTIAL, and still in the proxy's batch")
    target = ["--account", doomed.account[:8]] if whole_account else [doomed.id[:8]]
    forgotten = await run_foldline("forget", *target, "--yes", "--store", cli.path)
    assert forgotten.code == 0, forgotten.stderr
    await other.step()
    assert len(await cli.json("list")) == 1
    assert len((await cli.json("usage"))["rows"]) == 2
    assert (await cli.json("verify"))["ok"]
    store.close()  # reading a database's file would drop this process's locks on it
    on_disk = readable_bytes(cli.path.parent)
    assert (b"BYSTANDER" in on_disk, b"CONFIDENTIAL" in on_disk) == (True, False)


async def test_a_history_sent_again_after_forget_starts_afresh(proxy, agent, cli, store, recorded):
    client = await agent((await proxy()).url)
    await until_compacted(client, store)
    await cli.run("forget", await recorded(client), "--yes")
    client.replies.clear()
    await until_compacted(client, store, 2)
    await recorded(client)
    assert (await cli.json("verify"))["faults"] == []


async def test_shadow_savings_are_not_counted_as_real(proxy, agent, upstream, cli, store, recorded):
    upstream.window = 100_000
    client = await agent((await proxy(policy="shadow")).url)
    await client.grow(16, tokens=700)
    id = await recorded(client)
    shown, total = await cli.json("show", id), (await cli.json("usage"))["total"]
    assert (shown["shadow"], total["saved_tokens"]) == (True, 0)
    assert shown["saved_tokens"] == total["shadow_tokens"] > 0
    assert "Would save" in (await cli.run("show", id)).stdout
    assert (await cli.json("verify"))["ok"]


async def test_the_commands_and_pages_work_on_postgres(proxy, agent, stack, cli):
    cli.path = (await asyncio.to_thread(stack.enter_context, PostgresServer())).new_database()
    running = await proxy(store=cli.path)
    client = await agent(running.url, "chain")
    await until_compacted(client, running.store, 2)
    await running.flush()
    [listed] = await cli.json("list", client.fields["model"].upper())
    id, account = listed["id"], listed["account"]
    for by in ("account", "model", "day"):
        assert (await cli.json("usage", "--by", by, "--account", account))["total"]["turns"] == len(client.replies)
    assert meaning((await cli.json("export", id[:4]))["input"]) == meaning(client.history)
    assert "folded" in (await cli.run("diff", id)).stdout
    assert PASSWORD not in (await cli.run("verify")).output
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True), raise_for_status=True) as browser:
        pages = (f"conversations/{id}", f"conversations/{id}/history", f"checkpoints/{listed['window']}")
        for url in (running.dashboard_url, *(f"{running.origin}/ui/{page}" for page in pages)):
            assert id in await (await browser.get(url)).text()
    assert await cli.json("forget", "--account", account, "--yes") == {"conversations": 1, "accounts": [account]}
    assert await cli.json("list") == []


@pytest.mark.parametrize(("transport", "redact"), [("history", []), ("chain", []), ("chain", ["passed"])])
async def test_an_export_is_valid_after_a_recall(proxy, agent, upstream, cli, store, recorded, transport, redact):
    client = await agent((await proxy(policy=f"[defaults]\nredact = {redact}")).url, transport)
    await until_compacted(client, store)
    while not upstream.summaries[1:]:  # so that the recall is among the next checkpoint's recent steps
        await client.step(700)
    upstream.queue([items.reasoning(), items.function_call("foldline_recall", query="vendor")])
    await client.step(10)
    await until_compacted(client, store, 2)
    exported = await cli.run("export", await recorded(client), "--compacted")
    assert "foldline_recall" in exported.stderr
    assert await accepted(agent, upstream, json.loads(exported.stdout))
