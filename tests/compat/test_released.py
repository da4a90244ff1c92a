"""Today's code carries on from what each release wrote. `freeze.py` plays the scenes that are named here."""

import sqlite3
from contextlib import closing

import pytest

from foldline.codec.compression import decompressed
from tests.behaviour.helpers import (
    ERROR,
    checkpoint_in,
    conversation_of,
    meanings,
    of_type,
    policy,
    recall_call,
    recalled,
    refusals_but_of_thinking,
    until_compacted,
    window_of,
)
from tests.compat import identities
from tests.compat.frozen import CODE, MCP_SECRETS, RULES, STORE_KEY, formats, having
from tests.compat.identities import report
from tests.faults.checks import command, store_faults
from tests.policy.helpers import stored_bytes
from tests.support import items
from tests.support.agent import TASK
from tests.support.upstream import SUMMARY

SCENES = ["history", "fork", "tenant", "mcp", "recall", "chain", "disguised", "background", "conversation", "sealed"]


def test_fingerprints_and_digests_are_the_same(frozen):
    table = frozen.identities
    assert identities.hashed(table["account"], [row["item"] for row in table["items"]]) == table["items"]


async def test_callers_keep_their_accounts(frozen, upgraded, store):
    running, callers = await upgraded(policy=identities.GATEWAY), frozen.identities["callers"]
    opened = [await identities.conversation_opened_by(running.url, caller) for caller in callers]
    await running.flush()
    assert identities.accounts_of(store, opened) == [caller["account"] for caller in callers]


@having(*SCENES, "chat", "messages", "working")
async def test_a_conversation_keeps_its_checkpoint_and_compacts_onward(frozen, resume, upstream, store, name):
    scene = frozen.scene(name)
    running, client = await resume(scene)
    reply = await client.step(20)
    assert (conversation_of(reply), window_of(reply)) == (scene["conversation_id"], scene["window_id"])
    assert meanings(upstream.turns[-1].items)[: len(scene["given"])] == meanings(scene["given"])
    assert scene["summary"] in checkpoint_in(upstream.turns[-1])
    assert not upstream.summaries

    await until_compacted(client, upstream)
    [summary] = upstream.summaries
    assert scene["summary"] in summary.text
    assert SUMMARY in checkpoint_in(upstream.turns[-1]) and ERROR in checkpoint_in(upstream.turns[-1])
    assert TASK in upstream.turns[-1].text
    assert not (refusals_but_of_thinking(upstream) if name == "messages" else upstream.refusals)
    await running.flush()
    assert store_faults(store) == []


async def test_a_draft_spares_the_summary(frozen, resume, upstream):
    _, client = await resume(scene := frozen.scene("draft"))
    while window_of(await client.step(300)) == "0":
        pass
    assert scene["summary"] in checkpoint_in(upstream.turns[-1])
    assert not upstream.summaries


@having("working")
async def test_the_next_checkpoint_has_the_instructions_and_the_code_in_hand(frozen, resume, upstream, name):
    upstream.script = lambda call: items.function_call("shell", command="make")
    _, client = await resume(frozen.scene(name))
    await client.step(20)
    await until_compacted(client, upstream)
    assert all(text in checkpoint_in(upstream.turns[-1]) for text in (SUMMARY, RULES, CODE))


@having("working", "chat", "messages")
async def test_a_history_with_a_cleared_output_is_found_by_its_outline(frozen, resume, upstream, name):
    _, client = await resume(scene := frozen.scene(name))
    of_type(client.history, "function_call_output")[0]["output"] = "[Old tool result content cleared]"
    reply = await client.step(20)
    assert (conversation_of(reply), window_of(reply)) == (scene["conversation_id"], scene["window_id"])
    assert not upstream.summaries


@having("working", "chat", "messages")
async def test_a_conversation_goes_on_under_a_new_credential(frozen, resume, upstream, name):
    _, client = await resume(scene := frozen.scene(name))
    upstream.same_account["sk-rotated"], client.key = client.key, "sk-rotated"
    reply = await client.step(20)
    assert (conversation_of(reply), window_of(reply)) == (scene["conversation_id"], scene["window_id"])


@having("encrypted")
async def test_an_encrypted_store_gives_its_checkpoint_and_archive(frozen, resume, upstream, store, monkeypatch, name):
    monkeypatch.setenv("FOLDLINE_STORE_KEY", STORE_KEY)
    _, client = await resume(scene := frozen.scene(name))
    upstream.queue(recall_call("ledger"), [items.assistant("Found it.")])
    assert window_of(await client.step(20)) == scene["window_id"]
    assert scene["summary"] in checkpoint_in(upstream.turns[-1])
    assert ERROR in recalled(upstream.turns[-1])[0]
    assert store_faults(store) == []


@having("recall", "chat", "messages")
async def test_a_recall_exchange_is_given_back_to_the_model(frozen, resume, upstream, name):
    _, client = await resume(frozen.scene(name))
    await client.step(20)
    [result] = recalled(upstream.turns[-1])
    assert ERROR in result


async def test_recall_searches_a_chains_archive(frozen, resume, upstream):
    _, client = await resume(frozen.scene("chain"))
    upstream.queue(recall_call("ledger"), [items.assistant("Found it.")])
    await client.step(20)
    assert ERROR in recalled(upstream.turns[-1])[0]


async def test_a_disguised_response_is_fetched_as_it_was_shown(frozen, resume):
    _, client = await resume(scene := frozen.scene("disguised"))
    assert (await client.request("GET", f"/responses/{scene['previous']}")).body == scene["shown"]


def turn_contexts(store):
    select = "SELECT turn_context FROM checkpoints"
    connect = pytest.importorskip("psycopg").connect if store.startswith("postgresql:") else sqlite3.connect
    with closing(connect(store)) as connection:
        return b"".join(decompressed(context) for (context,) in connection.execute(select))


@pytest.mark.parametrize("frozen", formats()[:1], ids=["format-1"])
async def test_the_upgrade_removes_the_mcp_credentials_that_were_stored(frozen, upgraded, store, tmp_path):
    assert all(secret.encode() in turn_contexts(store) for secret in MCP_SECRETS)
    await upgraded()
    assert b"wiki.example" in turn_contexts(store)
    exported = command("export", frozen.scene("mcp")["conversation_id"], "--store", store).stdout
    left = turn_contexts(store) + stored_bytes(tmp_path) + exported.encode()
    assert [secret for secret in MCP_SECRETS if secret.encode() in left] == []


async def test_the_commands_read_what_was_recorded(frozen, upgraded, store):
    await upgraded()
    assert store_faults(store) == []
    usage = report(store, "usage")
    pairs = zip([*usage["rows"], usage["total"]], [*frozen.usage["rows"], frozen.usage["total"]], strict=True)
    for today, released in pairs:
        assert today.items() >= released.items()

    trunk, fork = frozen.scene("history"), frozen.scene("fork")
    listed = {each["id"]: each for each in report(store, "list", "--limit", 100)}
    assert listed[fork["conversation_id"]]["parent"] == trunk["conversation_id"]
    exported = command("export", fork["conversation_id"], "--store", store).stdout
    assert TASK in exported and ERROR in exported


@pytest.mark.parametrize("kind", ["account", "conversation"])
async def test_what_was_spent_counts_against_a_quota(frozen, resume, kind):
    scene = frozen.scene("history")
    [row] = [row for row in frozen.usage["rows"] if row["key"] == scene["account"]]
    spent = row["input_tokens"] + row["output_tokens"] + row["own_tokens"]
    for quota, status in ((spent, 429), (spent + 1, 200)):
        _, client = await resume(scene, policy(f"quota.{kind} = {quota}", 'quota.period = "month"'))
        assert (await client.step(20, check=False)).status == status
