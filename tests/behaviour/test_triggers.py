"""Compactions that someone asks for: an operator, or the client by the API's own means."""

import time

import pytest

from tests.behaviour.doors import by_doors
from tests.behaviour.helpers import (
    ERROR,
    NOW,
    RESET,
    STEP,
    TRIGGER,
    WINDOW,
    check_one_response,
    checkpoint_in,
    conversation_of,
    conversations,
    events,
    extends,
    fail_a_check,
    is_checkpoint,
    of_type,
    policy,
    turns,
    until_compacted,
    window_of,
)
from tests.support import items
from tests.support.agent import TASK
from tests.support.proxies import eventually, run_foldline
from tests.support.upstream import MODEL, SUMMARY

FORMS = ("compact_endpoint", "compaction_trigger", "context_management")


def threshold(tokens):
    return [{"type": "compaction", "compact_threshold": tokens}]


@pytest.mark.parametrize(("header", "implementation"), [(NOW, "summary"), (RESET, "reset")], ids=["now", "reset"])
async def test_a_header_compacts_at_once_and_once(door, upstream, header, implementation):
    client = await door.open(policy="default")
    await client.grow(4, STEP)
    await client.disconnect()
    await client.ask("Next topic.", headers=header)
    compacted = upstream.turns[-1]
    await client.step(20)

    [event] = await events(door.proxy)
    assert (event.trigger, event.implementation, event.phase) == ("manual", implementation, "pre_turn")
    assert event.tokens_after < event.tokens_before
    assert (SUMMARY in compacted.text) == (implementation == "summary")
    assert (items.text_of(compacted.items[0]), items.text_of(compacted.items[-1])) == (TASK, "Next topic.")
    assert extends(upstream.turns[-1], compacted)


async def test_a_retry_with_the_header_buys_no_second_summary(start, upstream):
    _, client = await start()
    await client.grow(4, STEP)
    before = list(client.history)
    first = await client.step(STEP, headers=NOW)
    client.history = before
    assert window_of(await client.step(STEP, headers=NOW)) == window_of(first) != "0"
    assert len(upstream.summaries) == 1


async def test_a_reset_drops_the_earlier_summary(start, upstream):
    _, client = await start()
    await until_compacted(client, upstream)
    await client.step(20, headers=RESET)
    assert SUMMARY not in upstream.turns[-1].text
    assert TASK in upstream.turns[-1].text


async def test_the_header_is_harmless_on_a_first_request_and_refused_when_misspelt(start, upstream):
    _, client = await start()
    assert window_of(await client.step(headers=NOW)) == "0"
    reply = await client.step(check=False, headers={"x-foldline-compact": "please"})
    assert reply.status == 400
    assert "x-foldline-compact" in reply.error["message"]
    assert len(upstream.calls) == 1


@pytest.mark.parametrize(("flags", "implementation"), [([], "summary"), (["--reset"], "reset")], ids=["now", "reset"])
async def test_the_command_takes_effect_at_the_next_request(start, upstream, agent, tmp_path, flags, implementation):
    running, client = await start()
    await client.grow(4, STEP)
    await (bystander := await agent(running.url, seed=1)).grow(4, STEP)
    await running.flush()
    finished = await run_foldline(
        "compact", conversation_of(client.replies[0]), *flags, "--store", tmp_path / "store.db"
    )
    assert finished.code == 0, finished.stderr
    await eventually(lambda: running.engine.orders.waiting)

    assert window_of(await bystander.step(20)) == "0"
    assert len({"0", *map(window_of, await client.grow(2, 20))}) == 2
    assert [(event.trigger, event.implementation) for event in await events(running)] == [("manual", implementation)]


async def compact_itself(client, form):
    """As a client does: it asks, keeps the item, and discards what that stands for. Returns the item."""
    results = [items.function_output(call, "ok") for call in client.open_calls]
    if form == "compact_endpoint":
        reply = await client.request("POST", "/responses/compact", {"model": MODEL, "input": client.history + results})
        assert (reply.status, reply.body.get("object")) == (200, "response.compaction"), reply.error
        client.history = reply.output
    elif form == "compaction_trigger":
        check_one_response(reply := await client.send(*results, TRIGGER))
        assert len(reply.output) == 1
        client.history = [items.user(TASK), *reply.output]
    else:
        check_one_response(reply := await client.send(*results, context_management=threshold(1_000)))
        client.history = reply.output
    [item] = of_type(reply.output, "compaction")
    return item


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("form", FORMS)
async def test_the_clients_own_compaction_is_passed_on_and_recorded(start, upstream, form, checkpointed):
    running, client = await start()
    await client.grow(10 if checkpointed else 5, STEP)
    item = await compact_itself(client, form)
    assert item in upstream.calls[-1].response["output"]
    event = (await events(running))[-1]
    assert (event.status, event.trigger) == ("client", "client")

    await client.ask("Go on.")
    assert item in upstream.turns[-1].items
    await until_compacted(client, upstream)
    assert item in upstream.turns[-1].items + upstream.summaries[-1].items
    assert not upstream.refusals


@pytest.mark.parametrize("transport", ["history", "history_plain"])
@pytest.mark.parametrize("producer", ["summary", "baseline"])
@pytest.mark.parametrize("form", FORMS)
async def test_where_the_upstream_has_none_foldline_serves_it(start, upstream, form, producer, transport):
    setattr(upstream, form, False)
    running, client = await start(transport, policy=policy(f'producer = "{producer}"'))
    await fail_a_check(client, upstream)
    for _ in range(2):
        await client.grow(4, STEP)
        item = await compact_itself(client, form)
        assert "ledger" not in item["encrypted_content"]
        await client.ask("Go on.")
        last = upstream.turns[-1]
        assert not of_type(last.items, "compaction")
        assert list(map(items.text_of, last.items)).count(TASK) == sum(map(is_checkpoint, last.items)) == 1
        assert ERROR in checkpoint_in(last)
        assert (SUMMARY in last.text) == (producer == "summary")
        assert last.tokens < 0.45 * WINDOW

    assert len(upstream.refusals) == 1, "what the upstream lacks is learned"
    assert [event.trigger for event in await events(running)] == ["client"] * 2
    assert len({each.root for each in await conversations(running)}) == 1
    await until_compacted(client, upstream)
    assert ERROR in checkpoint_in(upstream.turns[-1])


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("transport", ["chain", "websocket", "bridged", "conversation"])
async def test_a_trigger_on_a_chain_gives_an_id_to_go_on_from(start, upstream, transport, served):
    upstream.compaction_trigger = not served
    _, client = await start(transport)
    await client.grow(4, STEP)
    await compact_itself(client, "compaction_trigger")
    await client.ask("Go on.")
    assert list(map(items.text_of, upstream.turns[-1].items)).count(TASK) == 1
    assert (SUMMARY in upstream.turns[-1].text) == served
    await client.grow(10, STEP)
    assert len(upstream.refusals) == served


@pytest.mark.parametrize("served", [False, True])
@by_doors("responses")
async def test_a_client_that_keeps_everything_and_sets_a_threshold_goes_on(door, upstream, served):
    upstream.context_management = not served
    client = await door.open(context_management=threshold(2_500))
    for reply in await client.grow(16, STEP):
        check_one_response(reply)
    assert 2 <= len(await events(door.proxy)) <= 5
    assert len(upstream.refusals) == served
    assert not served or list(map(items.text_of, upstream.turns[-1].items)).count(TASK) == 1


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("served", [False, True])
async def test_a_client_may_compact_a_history_larger_than_the_window(start, upstream, form, served):
    setattr(upstream, form, not served)
    _, client = await start()
    client.history = items.history(30, STEP, task=TASK)
    await compact_itself(client, form)
    await client.ask("Go on.")
    assert TASK in upstream.turns[-1].text


@pytest.mark.parametrize("form", FORMS)
async def test_a_sealed_item_outlives_the_credential_and_the_stores_retention(start, upstream, form):
    setattr(upstream, form, False)
    running, client = await start()
    await client.grow(5, STEP)
    await compact_itself(client, form)
    await running.flush()
    assert running.store.expire(time.time() + 365 * 86_400)
    client.url, client.key = (await start())[0].url, "sk-rotated"
    await client.ask("Go on.")
    assert TASK in upstream.turns[-1].text
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


@pytest.mark.parametrize("forgery", ["altered", "cut", "empty", "another_store", "foreign"])
async def test_a_forged_item_gets_the_apis_error_and_never_a_shorter_history(start, proxy, upstream, tmp_path, forgery):
    upstream.compaction_trigger = False
    _, client = await start()
    await client.grow(5, STEP)
    item = await compact_itself(client, "compaction_trigger")
    sealed = item["encrypted_content"]
    altered = sealed[:40] + ("B" if sealed[40] == "A" else "A") + sealed[41:]
    forged = {"altered": altered, "cut": sealed[:-9], "empty": sealed.partition(".")[0] + ".", "foreign": "gAAAAAB"}
    item["encrypted_content"] = forged.get(forgery, sealed)
    if forgery == "another_store":
        client.url = (await proxy(store=str(tmp_path / "other.db"))).url
    reply = await client.ask("Go on.", check=False)
    assert (reply.status, reply.error["code"]) == (400, "invalid_encrypted_content")


async def test_foldline_acts_ahead_of_a_client_that_compacts_by_itself(start, upstream):
    running, client = await start(window=None, model="gpt-6", headers={"user-agent": "codex_cli_rs/0.177.4"})
    plain = (await client.grow(3, STEP))[-1]
    compacted = await client.step(20, headers=NOW)
    assert "x-reasoning-included" not in plain.headers
    assert compacted.headers["x-reasoning-included"] == "true"
    assert (await turns(running, conversation_of(plain)))[-1].limit_tokens == 244_800


@pytest.mark.parametrize("served", [False, True])
async def test_the_compact_endpoint_takes_a_previous_response(start, upstream, served):
    upstream.compact_endpoint = not served
    _, client = await start("chain")
    await client.grow(10, STEP)
    await client.finish()
    body = {"model": MODEL, "previous_response_id": client.previous}
    client.history, client.previous = (await client.request("POST", "/responses/compact", body)).output, None
    assert of_type(client.history, "compaction")
    await client.ask("Go on.")
    await client.grow(10, STEP)
    assert list(map(items.text_of, upstream.turns[-1].items)).count(TASK) == 1


async def test_messages_that_a_client_keeps_beside_a_sealed_item_appear_once(start, upstream):
    upstream.compaction_trigger = False
    old, new = (items.user(f"<environment_context>{folder}</environment_context>") for folder in ("/old", "/new"))
    _, client = await start()
    await client.send(items.developer("Old orders."), old, items.user(TASK))
    await client.grow(4, STEP)
    item = await compact_itself(client, "compaction_trigger")
    client.history = [items.developer("New orders."), new, items.user(TASK), item]
    await client.send()
    text = upstream.turns[-1].text
    assert [text.count(part) for part in ("New orders.", "Old orders.", "/new", TASK)] == [1, 0, 1, 1]
    assert text.find("/old") < text.find("/new"), "the context in force comes last"
    await until_compacted(client, upstream)
    assert [upstream.turns[-1].text.count(part) for part in ("/new", "/old")] == [1, 0]


@pytest.mark.parametrize("form", FORMS)
async def test_a_sealed_item_brings_back_the_leading_developer_messages(start, upstream, form):
    setattr(upstream, form, False)
    leading = [items.user("You work in a sandbox.", "system"), items.developer("Never touch production.")]
    _, client = await start()
    await client.send(*leading, items.user(TASK))
    for _ in range(2):
        await client.grow(4, STEP)
        await compact_itself(client, form)
        await client.ask("Go on.")
        assert upstream.turns[-1].items[:2] == leading
        assert upstream.turns[-1].text.count("Never touch production.") == 1


@pytest.mark.parametrize(
    ("model", "window", "limit"),
    [
        ("gpt-6", 600_000, 600_000),
        ("gpt-6", 100_000, 100_000),
        ("gpt-6.1-sol", None, 450_000),
        ("gpt-6.1-terra", None, 450_000),
        ("gpt-6.2-sol", None, 450_000),
        ("gpt-5.5", None, 244_800),
    ],
)
async def test_codexs_threshold_follows_the_model_and_gives_way_to_a_stated_window(start, model, window, limit):
    running, client = await start(window=window, model=model, headers={"user-agent": "codex_cli_rs/0.177.4"})
    reply = await client.send(*items.history(3, STEP))
    assert [turn.limit_tokens for turn in await turns(running, conversation_of(reply))] == [limit]


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("model", [{}, {"model": None}], ids=["absent", "null"])
async def test_a_compact_request_with_no_model_is_refused(start, upstream, served, model):
    upstream.compact_endpoint = not served
    running, client = await start()
    reply = await client.request("POST", "/responses/compact", {"input": items.history(3, STEP), **model})
    assert reply.status == 400
    assert reply.error["param"] == "model"
    assert not upstream.summaries
    assert not await events(running)
