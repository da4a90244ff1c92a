"""An attempt that failed, or a stored record that can't be read, costs a conversation nothing."""

import json
import sqlite3
from contextlib import closing

import pytest

from foldline.context.notes import ProducerOutput
from foldline.store import tables
from tests.behaviour.doors import by_doors
from tests.behaviour.helpers import (
    ERROR,
    STEP,
    WINDOW,
    check_one_response,
    checkpoint_in,
    conversations,
    events,
    extends,
    fail_a_check,
    meanings,
    of_type,
    policy,
    recall_call,
    until_compacted,
    window_of,
)
from tests.policy.helpers import checkpoints, rows
from tests.support import items
from tests.support.agent import TASK
from tests.support.proxies import eventually
from tests.support.upstream import SUMMARY, error_answer, tool_loop


def is_whole(call, client):
    return meanings(call.items + client.replies[-1].output) == meanings(client.history)


async def check_nothing_installed(running, folder):
    assert not [event for event in await events(running) if event.status == "installed"]
    assert not any(each.compactions or each.checkpoint for each in await conversations(running))
    assert not checkpoints(folder)


async def test_a_request_refused_for_its_output_cap_is_sent_whole_with_a_smaller_one(door, upstream, tmp_path):
    upstream.window, upstream.shared_window, upstream.overflow = 8_000, True, "openrouter"
    client = await door.open(window=None, **({"max_output_tokens": 250} if door.format == "messages" else {}))
    await client.grow(7, STEP)
    assert not (await client.step(20, max_output_tokens=8_000, check=False)).ok
    await check_nothing_installed(door.proxy, tmp_path)
    await client.step(20, max_output_tokens=250)
    assert is_whole(upstream.turns[-1], client)
    await door.restart()
    await client.step(20, max_output_tokens=250)
    assert is_whole(upstream.turns[-1], client)


@pytest.mark.parametrize(
    "switches",
    [{"overflow": "http"}, {"overflow": "stream"}, {"overflow": "llamacpp"}, {"dialect": "vllm"}],
    ids=["http", "stream", "llamacpp", "listed"],
)
@pytest.mark.parametrize("stated", [None, 8_000])
async def test_an_impossible_output_cap_does_no_harm_however_it_is_refused(start, upstream, switches, stated):
    vars(upstream).update(switches, window=8_000, shared_window=True)
    _, client = await start(window=stated)
    history = items.history(7, STEP, task=TASK)
    assert not (await client.send(*history, max_output_tokens=8_000, check=False)).ok
    await client.send(*history, max_output_tokens=250)
    assert is_whole(upstream.turns[-1], client)


@pytest.mark.parametrize("status", [400, 429, 500])
async def test_an_overflow_whose_resend_fails_in_another_way_installs_nothing(start, upstream, tmp_path, status):
    def refuse(call):
        if upstream.turns == [call] == upstream.calls:
            return error_answer(400, "Your input exceeds the context window of this model.", "context_length_exceeded")
        return error_answer(status) if call in upstream.turns else None

    running, client = await start(window=16_000)
    history, upstream.intercept = items.history(10, STEP), refuse
    assert (await client.send(*history, check=False)).status == status
    await check_nothing_installed(running, tmp_path)
    upstream.intercept = None
    await client.send(*history)
    assert is_whole(upstream.turns[-1], client)


async def test_a_checkpoint_for_a_model_that_was_refused_is_not_used_for_the_one_that_works(start, upstream, tmp_path):
    missing = 404, "The model does not exist.", "model_not_found"
    upstream.intercept = lambda call: error_answer(*missing) if call.model == "small" else None
    windows = policy(large="window = 16000", small="window = 4000")
    running, client = await start(window=None, policy=windows, model="large")
    await client.send(*items.history(12, STEP))
    assert (await client.step(20, model="small", check=False)).status == 404
    await check_nothing_installed(running, tmp_path)
    await client.step(20)
    assert is_whole(upstream.turns[-1], client)


async def test_a_failed_attempt_leaves_the_earlier_checkpoint_in_force(door, upstream):
    client = await door.open()
    await until_compacted(client, upstream)
    await client.grow(2, STEP)
    before, upstream.shared_window = upstream.turns[-1], True
    assert not (await client.step(20, max_output_tokens=WINDOW, check=False)).ok
    await client.step(20, max_output_tokens=100)
    assert extends(upstream.turns[-1], before)
    assert len(await events(door.proxy)) == 1


async def test_a_retry_after_a_passing_failure_buys_no_second_summary(start, upstream):
    running, client = await start()
    upstream.intercept = lambda call: error_answer(500) if call in upstream.turns else None
    history = items.history(12, STEP)
    assert (await client.send(*history, check=False)).status == 500
    upstream.intercept, bought = None, len(upstream.summaries)
    await client.send(*history)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert (len(upstream.summaries), len(await events(running))) == (bought, 1)


def of_a_later_version(stored):
    value = json.loads(stored)
    return json.dumps((value if isinstance(value, dict) else {"parts": value}) | {"version": 999}).encode()


UNREADABLE = {
    "version": of_a_later_version,
    "fields": lambda stored: b'{"renamed": []}',
    "type": lambda stored: b"[7]",
}


async def rewrite(running, table, column, change):
    """As another version might have written that column of every row, with a checksum to match."""
    await running.flush()
    database = running.store.database
    records = table.select(database, "1 = 1")
    assert records
    for record in records:
        setattr(record, column, change(getattr(record, column)))
        database.run(table.upsert, *table.row(record, None))


@pytest.mark.parametrize("transport", ["history", "chain"])
@pytest.mark.parametrize("form", UNREADABLE)
@pytest.mark.parametrize("column", ["memory", "summary"])
async def test_a_checkpoints_unreadable_memory_or_notes_are_made_again(start, upstream, transport, column, form):
    running, client = await start(transport)
    await fail_a_check(client, upstream)
    await until_compacted(client, upstream)
    await rewrite(running, tables.CHECKPOINTS, column, UNREADABLE[form])
    client.url = (await start())[0].url
    await client.grow(14, STEP)
    assert ERROR in checkpoint_in(upstream.turns[-1])
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert TASK in upstream.turns[-1].text
    assert not upstream.refusals


@pytest.mark.parametrize("form", UNREADABLE)
@pytest.mark.parametrize("layer", ["inside", "outside"])
async def test_an_unreadable_draft_is_made_again(start, upstream, tmp_path, monkeypatch, layer, form):
    running, client = await start(window=8_000, policy="default")
    with monkeypatch.context() as patch:
        if layer == "inside":  # of its encryption
            dump = ProducerOutput.dump
            patch.setattr(ProducerOutput, "dump", lambda material: UNREADABLE[form](dump(material)))
        await client.send(*items.history(13, STEP))
        await client.step(20)
        await eventually(lambda: any(draft["material"] for draft in rows(tmp_path, "drafts")))
    if layer == "outside":
        await rewrite(running, tables.DRAFTS, "material", UNREADABLE[form])
    upstream.summarise = lambda call: "Written again."
    client.url = (await start(window=8_000, policy="default"))[0].url
    await client.grow(6, STEP)
    assert "Written again." in checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals


@pytest.mark.parametrize("form", UNREADABLE)
async def test_an_unreadable_exchange_with_recall_is_left_out(start, upstream, form):
    running, client = await start()
    await until_compacted(client, upstream)
    upstream.queue([items.reasoning(), recall_call("value")], tool_loop)
    await client.step(20)
    await rewrite(running, tables.SPLICES, "exchange", UNREADABLE[form])
    client.url = (await start())[0].url
    await client.grow(10, STEP)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert len(upstream.refusals) <= 1, "the reasoning that led to the lost call is mended once"


@pytest.mark.parametrize("form", UNREADABLE)
@pytest.mark.parametrize("steps", [3, 10], ids=["short", "compacted"])
async def test_a_chain_goes_on_from_a_link_with_unreadable_notes(start, upstream, form, steps):
    running, client = await start("chain")
    await client.grow(steps, STEP)
    await rewrite(running, tables.LINKS, "notes", UNREADABLE[form])
    client.url = (await start())[0].url
    assert (await client.request("GET", f"/responses/{client.previous}")).ok
    await client.grow(10, STEP)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert TASK in upstream.turns[-1].text
    assert not upstream.refusals


@pytest.mark.parametrize("producer", ["remote_v1", "remote_v2"])
@by_doors("responses")
async def test_a_providers_item_that_stops_decrypting_is_made_again_unseen(door, upstream, producer):
    client = await door.open(policy=policy(f'producer = "{producer}"'))
    await fail_a_check(client, upstream)
    await until_compacted(client, upstream)
    [stale] = of_type(upstream.turns[-1].items, "compaction")
    upstream.families[client.fields["model"]] = "rotated"
    check_one_response(await client.step(20))
    assert stale not in upstream.turns[-1].items
    assert TASK in upstream.turns[-1].text
    assert ERROR in checkpoint_in(upstream.turns[-1])

    refused = len(upstream.refusals)
    await door.restart()
    await client.grow(8, STEP)
    assert len(upstream.refusals) == refused


async def test_a_providers_item_that_stops_decrypting_as_the_next_is_due_is_not_carried_on(start, upstream):
    _, client = await start(policy=policy('producer = "remote_v2"'))
    await until_compacted(client, upstream)
    await client.grow(3, STEP)
    upstream.families[client.fields["model"]] = "rotated"
    check_one_response(await client.step(1_500))
    assert TASK in upstream.turns[-1].text


async def test_the_clients_own_item_that_stops_decrypting_gets_the_apis_error(start, upstream):
    _, client = await start()
    reply = await client.send(items.user(TASK), items.compaction(family="rotated"), check=False)
    assert (reply.status, reply.error["code"]) == (400, "invalid_encrypted_content")
    assert len(upstream.calls) == 1


@pytest.mark.parametrize("returns", [False, True], ids=["stays", "returns"])
async def test_a_chain_is_compacted_once_another_replicas_late_writes_arrive(start, upstream, tmp_path, returns):
    upstream.lists_input = False
    first, client = await start("chain")
    second, _ = await start()
    await client.grow(3, STEP)
    await first.flush()
    with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as store:
        store.execute("CREATE TEMP TABLE late AS SELECT * FROM links ORDER BY created_at DESC LIMIT 2")
        store.execute("DELETE FROM links WHERE id IN (SELECT id FROM late)")
        client.url = second.url
        await client.step(STEP)
        await second.flush()
        store.execute("INSERT INTO links SELECT * FROM late")
    client.url = first.url if returns else second.url
    last = (await client.grow(10, STEP))[-1]
    assert window_of(last) != "0"
    assert (
        meanings(upstream.summaries[0].items[:-1]) == meanings(client.history)[: len(upstream.summaries[0].items) - 1]
    )
    assert not upstream.refusals
