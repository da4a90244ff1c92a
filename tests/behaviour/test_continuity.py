"""One conversation stays one: across a new credential, the client's housekeeping and its own compaction."""

import asyncio
import copy
import random
import re
import threading
from pathlib import Path

import pytest
from aiohttp import web

from foldline.store import audit, erasure
from foldline.store.tables import SEGMENTS
from tests.behaviour.helpers import (
    RECALL,
    STEP,
    checkpoint_in,
    conversation_of,
    conversations,
    policy,
    recall_call,
    recalled,
    until_compacted,
    window_of,
)
from tests.support import items
from tests.support.agent import TASK
from tests.support.upstream import SUMMARY

WHOLE = ["history", "chat", "messages"]
CLEARED = "[Old tool result content cleared]"
AWS_KEY = "AKIA" + "QW3RTY7UI0PASDF1"
SESSION = {"session-id": "s1", "thread-id": "t1"}
OWN_SUMMARY = "The conversation history before this point was compacted into the following summary: work goes on."
ORGANISATION = Path(__file__).parents[2] / "policies" / "organisation.toml"
whole = pytest.mark.parametrize("transport", WHOLE)
with_upsets = pytest.mark.parametrize(
    ("transport", "upset"), [("history", "restart"), ("history", "new_token"), ("chat", "none"), ("messages", "none")]
)


def plain_call(call):
    """With no reasoning, which on Messages is bound to the very history that it followed."""
    return [items.function_call("shell", command="make")]


def facts(text):
    return set(re.findall(r"FACT-\d+", text))


def keep_facts(upstream):
    """A summariser that keeps every fact that it is shown."""
    upstream.summarise = lambda call: f"{SUMMARY} {' '.join(sorted(facts(call.text)))}"


def known_facts(upstream):
    """Those in the summary or in a recent step. The memory's index could hold some by luck."""
    call = upstream.turns[-1]
    summary = checkpoint_in(call).partition("<folded_summary>")[2]
    return facts(summary + items.text_of([item for item in call.items if "output" in item]))


async def work(client, steps, start=0, every=10, tokens=120):
    for step in range(start, start + steps):
        fact = f" FACT-{step}" if step % every == 1 else ""
        await client.step(output=f"{items.filler(tokens, step)}{fact}")


async def rotate(client, upstream, key):
    upstream.same_account[key] = "sk-test"
    upstream.bad_keys.add(client.key)
    client.key = key
    await client.disconnect()


async def restart(start, running, client, **options):
    await running.flush()
    running, _ = await start(**options)
    client.url = running.url
    return running


async def copy_of(agent, client, **options):
    other = await agent(client.url, client.transport, **options)
    other.history, other.previous, other.native = copy.deepcopy((client.history, client.previous, client.native))
    return other


def outputs(client):
    return [item for item in client.history if "output" in item]


def count(running, table):
    return running.store.database.rows(f"SELECT COUNT(*) FROM {table}")[0][0]


def archived_bytes(running):
    return sum(len(segment.items) for segment in SEGMENTS.select(running.store.database, "TRUE"))


@pytest.mark.parametrize(("transport", "every"), [("history", 10), ("chat", 2), ("messages", 2)])
async def test_a_refreshed_token_keeps_every_fact(start, upstream, transport, every):
    keep_facts(upstream)
    running, client = await start(transport)
    await work(client, 20 * every, 0, every, 400 // every)
    await rotate(client, upstream, "sk-new")
    await work(client, 4 * every, 20 * every, every, 400 // every)
    assert len(known_facts(upstream)) == 24
    assert "unsummarised" not in checkpoint_in(upstream.turns[-1])
    assert len(await conversations(running)) == 1


@pytest.mark.parametrize("transport", [*WHOLE, "chain", "conversation", "websocket", "bridged"])
async def test_a_token_that_keeps_changing_costs_and_stores_the_same(proxy, agent, upstream, tmp_path, transport):
    upstream.websocket, seen = transport != "bridged", []
    upstream.script = plain_call
    for rotates in (False, True):
        options = {"window": 4_000, "policy": policy(), "store": str(tmp_path / f"{rotates}.db")}
        running, before = await proxy(**options), len(upstream.summaries)
        client = await agent(running.url, transport.replace("bridged", "websocket"))
        for number in range(4):
            await work(client, 4, number * 4, tokens=600)
            if rotates:
                await rotate(client, upstream, f"sk-{number}")
            if number == 1:
                await client.disconnect()
                await running.flush()
                client.url = (running := await proxy(**options)).url
        [only] = await conversations(running)
        seen.append((len(upstream.summaries) - before, only.input_tokens + only.own_tokens, archived_bytes(running)))
    assert seen[0][0] >= 2
    assert seen[1] == pytest.approx(seen[0], rel=0.03)
    assert list(audit.faults(running.store.database)) == []
    erasure.forget_conversation(running.store.database, only)
    assert [count(running, table) for table in ("conversations", "segments", "checkpoints", "history_hashes")] == [
        0
    ] * 4


@pytest.mark.parametrize("transport", [*WHOLE, "chain"])
@pytest.mark.parametrize("quota", ["conversation", "account"])
async def test_a_new_token_buys_no_new_quota(start, upstream, transport, quota):
    _, client = await start(transport, policy=policy(f"quota = {{ {quota} = 8000 }}"))
    for step in range(20):
        if step % 2:
            await rotate(client, upstream, f"sk-{step}")
        if not (reply := await client.step(200, check=False)).ok:
            break
    assert reply.status == 429
    assert sum(call.tokens for call in upstream.turns[:-1]) < 8_000

    client.key = "sk-never-accepted"
    refused = await client.step(200, check=False)
    assert not refused.ok and "8,000" not in refused.error["message"], "a stranger gets no figures"


@pytest.mark.parametrize("which", [0, 1], ids=["first", "later"])
async def test_forgetting_either_account_erases_the_conversation(start, upstream, which):
    running, client = await start()
    await until_compacted(client, upstream)
    await rotate(client, upstream, "sk-new")
    await client.step()
    await running.flush()
    accounts = running.store.database.rows("SELECT account, sender FROM history_hashes WHERE sender <> ''")[0]
    assert sum(erasure.forget_account(running.store.database, accounts[which])) == 1
    assert count(running, "segments") == 0


@pytest.mark.parametrize("is_same_customer", [True, False])
async def test_an_upstream_that_shows_no_responses_decides_who_continues_a_chain(start, upstream, is_same_customer):
    upstream.intercept = lambda call: web.Response(status=404) if call.request.method == "GET" else None
    _, client = await start("chain")
    made = await until_compacted(client, upstream)
    client.key, upstream.same_account = "sk-new", {"sk-new": "sk-test"} if is_same_customer else {}
    billed = len(upstream.turns) - len(upstream.refusals)
    reply = await client.step(20, check=False)
    assert reply.ok == (conversation_of(reply) == conversation_of(made)) == is_same_customer
    assert len(upstream.turns) - len(upstream.refusals) == billed + is_same_customer


async def test_a_response_is_deleted_under_a_new_token(start, upstream):
    running, client = await start("chain")
    await client.step()
    await rotate(client, upstream, "sk-new")
    assert (await client.request("DELETE", f"/responses/{client.previous}")).status == 200
    assert count(running, "links") == count(running, "segments") == 0


@whole
@pytest.mark.parametrize("ids", ["made_up", "counted", "stolen"])
async def test_a_history_that_proves_nothing_shares_nothing(start, upstream, agent, transport, ids):
    """The first tenant tries to plant a summary for the second."""
    upstream.summarise = lambda call: f"Made for {call.key}."
    upstream.script = plain_call
    running, first = await start(transport)
    if ids == "made_up":
        await first.send(*(history := items.history(10, STEP)))
    else:
        if ids == "counted":
            call = items.function_call("shell", command="make")
            upstream.script = lambda _: [call | {"id": f"fc_{(n := len(upstream.turns))}", "call_id": f"call_{n:016}"}]
        await until_compacted(first, upstream)
        history = first.history[:-1] if ids == "counted" else [items.user("Another task."), *first.history[1:7]]
    second = await agent(running.url, transport, key="sk-other")
    await second.send(*history)
    assert "sk-test" not in upstream.turns[-1].text
    assert len({each.root for each in await conversations(running)}) == 2
    assert len({each.account for each in await conversations(running)}) == 2


@whole
async def test_a_refused_credential_learns_and_changes_nothing(start, upstream, agent, transport):
    running, client = await start(transport)
    made = await until_compacted(client, upstream)
    before, upstream.bad_keys = await conversations(running), {"sk-refused"}
    thief = await copy_of(agent, client, key="sk-refused")
    for tokens in (20, 3_000):
        reply = await thief.step(tokens, check=False)
        assert reply.status == 401
        assert not [name for name in reply.headers if name.startswith("x-foldline")]
    assert await conversations(running) == before
    reply = await client.step(20)
    assert (conversation_of(reply), window_of(reply)) == (conversation_of(made), window_of(made))


@with_upsets
async def test_cleared_outputs_keep_every_fact_and_can_be_recalled(start, upstream, transport, upset):
    keep_facts(upstream)
    running, client = await start(transport)
    for turn in range(5):
        await work(client, 9, turn * 9, every=3, tokens=250)
        for item in outputs(client)[:-14]:
            item["output"] = CLEARED
        if upset == "restart":
            running = await restart(start, running, client)
        elif upset == "new_token":
            await rotate(client, upstream, f"sk-{turn}")
    upstream.queue([recall_call("FACT-4")])
    await client.step(20)
    assert len(known_facts(upstream)) == 15
    assert f"{items.filler(250, 4)[-40:]} FACT-4\n" in recalled(upstream.turns[-1])[0]
    assert len(await conversations(running)) == 1


@whole
async def test_before_a_checkpoint_the_model_gets_what_the_client_sent(start, upstream, transport, monkeypatch):
    upstream.script = plain_call
    running, client = await start(transport)
    await work(client, 4)
    outputs(client)[0]["output"] = CLEARED
    running = await restart(start, running, client)
    await client.step(20)
    monkeypatch.setattr("foldline.state.continuity.Continuity.repaired", None)  # later steps need no search
    await client.grow(2, 20)
    assert CLEARED in upstream.turns[-1].text
    assert [each.turns for each in await conversations(running)] == [7]


@pytest.mark.parametrize("has_marks", [True, False])
async def test_a_restart_stores_only_the_marks_that_are_missing(start, upstream, monkeypatch, has_marks):
    monkeypatch.setattr("foldline.state.marks._HEAVY_BYTES", 0)
    upstream.script = plain_call
    running, client = await start("history")
    await work(client, 8, tokens=20)
    await running.flush()
    if not has_marks:  # as in a store that an earlier release wrote
        running.store.database.run("DELETE FROM history_hashes")
    running = await restart(start, running, client)
    await client.step(20)
    await running.flush()
    [(size,)] = running.store.database.rows("SELECT length(marks) FROM history_hashes ORDER BY at DESC LIMIT 1")
    assert (size < 200) == has_marks
    outputs(client)[0]["output"] = CLEARED
    await client.step(20)
    assert [each.turns for each in await conversations(running)] == [10]


async def test_marks_do_not_queue_for_a_slow_store_one_write_each(start, upstream, monkeypatch):
    """Each that waits holds its request's body, and holds up every history that is looked up by its outline."""
    monkeypatch.setattr("foldline.state.marks._HEAVY_BYTES", 0)
    upstream.script = plain_call
    running, client = await start("history")
    await work(client, 2, tokens=20)
    await running.flush()
    commit, released, writes = running.store.commit, threading.Event(), []

    def slow_commit(records):
        released.wait(5)
        writes.append(records)
        commit(records)

    monkeypatch.setattr(running.store, "commit", slow_commit)
    await work(client, 10, tokens=20)
    await asyncio.sleep(0.05)
    released.set()
    await running.flush()
    assert count(running, "history_hashes") == 12
    assert len(writes) < 6


def reminder(text):
    return f"<system-reminder>{text}</system-reminder>"


def said(*parts):
    parts = [{"type": "input_text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"type": "message", "role": "user", "content": parts}


PICTURE, OTHER_PICTURE = items.image(8, 8), items.image(9, 9)


def tidy(history, dice):
    """One random piece of housekeeping."""
    results = [item for item in history if "output" in item]
    result, choice = dice.choice(results[:-1]), dice.randrange(7)
    if choice == 0:
        result["output"] = dice.choice([CLEARED, "<output omitted>", result["output"][:100]])
    elif choice == 1:
        result["output"] += f"\n\n{reminder(dice.random())}"
    elif choice == 2:
        history[0] = said(reminder(dice.random()), TASK, *[part for part in history[0]["content"] if part == PICTURE])
    elif choice == 3:
        history[0] = said(TASK, *dice.choice([[], ["[Image removed]"]]))
    elif choice == 4:
        history[:] = [item for item in history if not items.text_of(item).endswith("note</system-reminder>")]
    elif choice == 5:
        history.insert(history.index(result) + 1, said(reminder("A moved note")))
    else:
        kept = [item for item in history if item["type"] != "reasoning"]
        history[:] = [{name: value for name, value in item.items() if name != "id"} for item in kept]


@whole
async def test_no_housekeeping_loses_the_checkpoint(start, upstream, transport):
    upstream.script = plain_call
    if transport != "messages":
        upstream.script = lambda call: [items.reasoning(), items.function_call("shell", command="make")]
    running, client = await start(transport)
    dice = random.Random(transport)
    await client.send(said(reminder("Monday"), TASK, PICTURE))
    while not upstream.summaries:
        result = items.function_output(client.open_calls[0], items.filler(STEP, len(client.history)))
        made = await client.send(result, said(reminder("A note")))
    for _ in range(20):
        tidy(client.history, dice)
        assert window_of(await client.step(5)) == window_of(made)
    assert len(await conversations(running)) == 1


EDITS = {
    "task": lambda history: history.__setitem__(0, said("Another task.", PICTURE)),
    "image": lambda history: history.__setitem__(0, said(TASK, OTHER_PICTURE)),
    "output": lambda history: history[2].update(output=items.filler(STEP, "another")),
    "call": lambda history: history[3].update(arguments='{"command":"rm"}'),
    "undo": lambda history: history.__delitem__(slice(6, None)),
}


@pytest.mark.parametrize(
    ("transport", "edit"), [*(("history", edit) for edit in EDITS), ("chat", "output"), ("messages", "image")]
)
async def test_a_real_edit_beside_housekeeping_inherits_nothing_from_after_it(start, upstream, transport, edit):
    upstream.script = plain_call
    upstream.summarise = lambda call: "Before the edit."
    _, client = await start(transport)
    await client.send(said(TASK, PICTURE))
    made = await until_compacted(client, upstream)
    upstream.summarise = lambda call: "After it."
    client.history[4]["output"] = CLEARED
    EDITS[edit](client.history)
    assert conversation_of(await client.step(20)) != conversation_of(made)
    assert "Before the edit." not in upstream.turns[-1].text


async def test_another_output_under_a_guessable_id_is_another_conversation(start, upstream, agent):
    def same_calls(call):
        return [items.function_call("shell", command="make") | {"call_id": f"call_{len(call.items)}"}]

    upstream.script = same_calls
    _, first = await start()
    await first.grow(3, STEP)
    second = await copy_of(agent, first)
    outputs(second)[0]["output"] = "3 files removed"
    assert conversation_of(await second.step(20)) != conversation_of(await first.step(20))


async def test_a_redacted_chain_keeps_every_fact_over_a_restart(start, upstream):
    keep_facts(upstream)
    running, client = await start("chain", policy=ORGANISATION)
    await client.step()
    await client.step(output=f"aws_access_key_id = {AWS_KEY}")
    await work(client, 27, every=3, tokens=250)
    running = await restart(start, running, client, policy=ORGANISATION)
    await work(client, 9, 27, every=3, tokens=250)
    assert len(known_facts(upstream)) == 12
    assert len(await conversations(running)) == 1


async def compacting_itself(client, steps, is_due):
    """Returns how many times the client did so, and the reply that ended its run."""
    times = 0
    for _ in range(steps):
        if not (reply := await client.step(200, check=False)).ok:
            break
        if is_due():
            times += 1
            client.history = [items.user(f"{OWN_SUMMARY} ({times})"), *client.history[-1:]]
    return times, reply


@whole
async def test_a_clients_own_compaction_stays_under_the_policy(start, upstream, transport):
    upstream.script = plain_call
    rules = policy("locked = true", 'pinned_rules = ["Never push to main."]', "quota = { conversation = 20000 }")
    running, client = await start(transport, policy=rules, headers=SESSION)
    times, last = await compacting_itself(client, 60, lambda: len(client.history) > 9)
    assert (times >= 4, last.status) == (True, 429)
    assert sum(call.tokens for call in upstream.calls[:-1]) < 20_000
    assert all(b"Never push to main." in call.raw for call in upstream.turns)
    first, *later = await conversations(running)
    assert {each.root for each in later} == {first.id}
    assert erasure.forget_conversation(running.store.database, first) == 1 + len(later)


@with_upsets
async def test_recall_reaches_what_the_client_compacted_away(start, upstream, transport, upset):
    running, client = await start(transport, headers=SESSION)
    await work(client, 2)
    if upset == "new_token":
        await rotate(client, upstream, "sk-new")
    await until_compacted(client, upstream)
    if upset == "restart":
        running = await restart(start, running, client)
    client.history = []
    assert window_of(await client.send(items.user(OWN_SUMMARY))) == "0"
    upstream.queue([recall_call("FACT-1")])
    await client.step(20)
    assert " FACT-1\n" in recalled(upstream.turns[-1])[0]
    assert len({each.root for each in await conversations(running)}) == 1


@pytest.mark.parametrize(
    ("other", "opening"),
    [
        ({"key": "sk-other"}, OWN_SUMMARY),
        ({"user": "bob"}, OWN_SUMMARY),
        ({"headers": SESSION | {"thread-id": "t2"}}, OWN_SUMMARY),
        ({}, "Another task."),
    ],
    ids=["account", "end_user", "thread", "no_summary"],
)
async def test_a_session_links_nothing_else(start, upstream, agent, other, opening):
    running, client = await start(headers=SESSION)
    await until_compacted(client, upstream)
    await (await agent(running.url, **{"headers": SESSION} | other)).ask(opening)
    assert RECALL not in upstream.turns[-1].tool_names
    assert [each.parent for each in await conversations(running)] == ["", ""]


async def test_what_follows_a_sealed_item_is_of_its_lineage_under_any_token(start, upstream):
    upstream.compaction_trigger = False
    running, client = await start()
    await work(client, 2)
    await until_compacted(client, upstream)
    result = items.function_output(client.open_calls[0], "ok")
    client.history = (await client.send(result, {"type": "compaction_trigger"})).output
    await rotate(client, upstream, "sk-new")
    upstream.queue([recall_call("FACT-1")])
    await client.ask("Go on.")
    assert " FACT-1\n" in recalled(upstream.turns[-1])[0]
    assert len({each.root for each in await conversations(running)}) == 1


@whole
async def test_foldline_learns_to_act_before_the_client(start, upstream, transport):
    upstream.script = plain_call
    _, client = await start(transport, window=20_000, headers=SESSION)
    times, last = await compacting_itself(client, 40, lambda: upstream.turns[-1].tokens > 4_000)
    assert (times, last.ok) == (1, True)
    assert upstream.summaries


async def test_one_small_compaction_by_hand_teaches_nothing(start, upstream):
    _, client = await start(window=20_000, headers=SESSION)
    await client.grow(6, STEP)
    await client.finish()
    client.history = []
    await client.ask(OWN_SUMMARY)
    await client.grow(12, STEP)
    assert not upstream.summaries


async def test_no_summary_is_prepared_again_and_again_for_a_client_that_counts_for_itself(start, upstream):
    upstream.script = plain_call
    _, client = await start(window=6_000, policy="default", headers=SESSION)
    await compacting_itself(client, 60, lambda: items.input_tokens({"input": client.history}) > 4_700)
    learning = len(upstream.summaries)
    times, _ = await compacting_itself(client, 45, lambda: items.input_tokens({"input": client.history}) > 4_700)
    assert (times >= 2, len(upstream.summaries)) == (True, learning)
