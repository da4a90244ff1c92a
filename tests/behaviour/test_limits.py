"""Where the limit comes from, and what a change of model does."""

import asyncio

import pytest

from foldline.simulator.rules import Refusal
from tests.behaviour.doors import by_doors
from tests.behaviour.helpers import (
    STEP,
    WINDOW,
    checkpoint_in,
    conversation_of,
    events,
    extends,
    of_type,
    policy,
    turns,
    until_compacted,
    window_of,
)
from tests.support import items
from tests.support.agent import TASK
from tests.support.upstream import MODEL, SUMMARY, error_answer

FILE = {"type": "input_file", "file_id": "file-large"}
READ_THE_FILE = {"role": "user", "content": [{"type": "input_text", "text": "Read it."}, FILE]}


def plain_loop(call):
    return items.function_call("shell", command="ls")


@pytest.mark.parametrize("dialect", ["vllm", "llamacpp", "openrouter", "ollama"])
async def test_the_limit_is_discovered_before_any_overflow(start, upstream, dialect):
    upstream.dialect, upstream.script, upstream.windows = dialect, plain_loop, {"other": 99_000, MODEL: WINDOW}
    _, client = await start(window=None)
    await client.grow(16, STEP)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert not [call for call in upstream.calls if call.refusal or call.dropped]
    assert [call.path for call in upstream.requests].count("/v1/models") == 1


async def test_ollama_is_never_left_to_truncate_silently(start, upstream):
    upstream.dialect, upstream.script, upstream.window = "ollama", plain_loop, WINDOW
    _, client = await start(window=None)
    await client.send(*items.history(20, STEP))
    reply = await client.ask(items.filler(WINDOW + 500), check=False)
    assert reply.error["code"] == "context_length_exceeded"
    assert not any(call.dropped for call in upstream.calls)


async def test_a_shared_window_leaves_room_for_the_output(start, upstream):
    upstream.dialect, upstream.window, upstream.shared_window = "vllm", 6_000, True
    _, client = await start(window=None, max_output_tokens=2_500)
    await client.grow(16, STEP)
    assert not upstream.refusals


@pytest.mark.parametrize(("model", "limit"), [("gpt-5", 272_000), ("gpt-4o-2024-08-06", 127_000), ("unheard-of", 0)])
async def test_the_table_of_models_gives_the_limit(start, model, limit):
    running, client = await start(window=None, model=model, max_output_tokens=1_000)
    reply = await client.send(*items.history(3, STEP))
    assert [turn.limit_tokens for turn in await turns(running, conversation_of(reply))] == [limit]


async def test_an_unknown_model_passes_until_it_overflows_and_the_lesson_is_the_tenants(start, upstream, agent):
    upstream.window = WINDOW
    running, client = await start(window=None)
    await until_compacted(client, upstream)
    assert upstream.turns[-2].refusal
    assert upstream.calls.index(upstream.summaries[0]) == upstream.calls.index(upstream.turns[-2]) + 1
    await client.grow(14, STEP)
    assert len(upstream.refusals) == 1

    upstream.window = None
    for other in ({"key": "sk-other"}, {"model": "another"}):
        assert window_of(await (await agent(running.url, **other)).send(*items.history(12, STEP))) == "0"


@pytest.mark.parametrize("form", ["http", "stream", "llamacpp"])
@pytest.mark.parametrize("stated", [None, 1_000_000])
async def test_a_history_of_many_windows_is_healed_when_the_limit_is_unknown(start, upstream, form, stated):
    upstream.window, upstream.overflow = WINDOW, form
    running, client = await start(window=stated)
    await client.send(*items.history(200, STEP, task=TASK))
    assert upstream.turns[-1].items[-1] == client.history[-3]
    assert TASK in upstream.turns[-1].text
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    spent = len(upstream.calls)
    replies = await client.grow(12, STEP)
    assert sum(bool(call.refusal) for call in upstream.calls[spent:]) <= 1
    assert len({window_of(reply) for reply in replies}) <= 1 + 4, "at most four more compactions"
    assert WINDOW * 0.75 <= (await turns(running, conversation_of(replies[-1])))[-1].limit_tokens <= WINDOW


def overflow():
    return error_answer(400, "Your input exceeds the context window of this model.", "context_length_exceeded")


async def check_limit_stands(running, agent, limit):
    """Another conversation of the tenant, at two thirds of the limit, goes through whole."""
    reply = await (await agent(running.url)).send(*items.history(10, limit // 15, "bystander", "Another task."))
    assert window_of(reply) == "0"
    assert [turn.limit_tokens for turn in await turns(running, conversation_of(reply))] == [limit]


@pytest.mark.parametrize("steps", [0, 8], ids=["opening", "compactable"])
async def test_an_overflow_that_no_smaller_request_cures_teaches_nothing(start, upstream, agent, steps):
    running, client = await start(window=16_000)
    upstream.intercept = lambda call: overflow() if call in upstream.turns else None
    reply = await client.send(*items.history(steps, STEP), check=False)
    assert reply.error["code"] == "context_length_exceeded"
    upstream.intercept = None
    await check_limit_stands(running, agent, 16_000)


@pytest.mark.parametrize("unseen", ["file", "reference"])
async def test_an_overflow_with_unseen_content_lowers_the_limit_for_its_own_request_only(
    start, upstream, agent, unseen
):
    running, client = await start(window=16_000)
    [stored] = upstream.account(client.key).keep_items([items.assistant("Made elsewhere.")])
    item = READ_THE_FILE if unseen == "file" else {"type": "item_reference", "id": stored["id"]}
    upstream.intercept = lambda call: overflow() if upstream.calls == [call] else None
    reply = await client.send(items.user(TASK), item, *items.history(12, STEP)[1:])
    assert window_of(reply) != "0"
    await check_limit_stands(running, agent, 16_000)


async def test_a_file_that_overflows_leaves_the_tenants_other_conversations_alone(start, upstream, agent):
    running, client = await start(window=16_000)
    upstream.intercept = lambda call: overflow() if FILE["file_id"].encode() in call.raw else None
    assert (await client.send(READ_THE_FILE, check=False)).error["code"] == "context_length_exceeded"
    await check_limit_stands(running, agent, 16_000)


async def test_a_files_tokens_are_not_taken_for_another_tokenizer(start, upstream, agent):
    def read(call):
        call.tokens += 12_000
        return "Read."

    running, client = await start(window=16_000)
    upstream.queue(read)
    assert (await client.send(READ_THE_FILE)).response["usage"]["input_tokens"] > 12_000
    await check_limit_stands(running, agent, 16_000)


async def test_an_overflow_that_a_smaller_request_cured_is_a_lesson_for_the_tenant(start, upstream, agent):
    upstream.window = WINDOW
    running, client = await start(window=16_000)
    await client.send(*items.history(10, STEP))
    refused = len(upstream.refusals)
    assert window_of(await (await agent(running.url)).send(*items.history(10, STEP, 1, "Another task."))) != "0"
    assert len(upstream.refusals) == refused > 0


async def test_another_tokenizer_is_learned_from_usage(start, upstream):
    upstream.token_scale = 1.6
    _, client = await start()
    await client.grow(20, 300)
    assert not upstream.refusals
    assert max(turn.tokens for turn in upstream.turns) > 0.7 * WINDOW


@pytest.mark.parametrize("transport", ["history", "chain", "websocket"])
@pytest.mark.parametrize("large_fails", [False, True])
async def test_a_downshift_compacts_with_the_previous_model_or_else_the_new(start, upstream, transport, large_fails):
    def summarise(call):
        if large_fails and call.model == "large":
            raise Refusal("The model is overloaded.", code="server_error", status=500)
        return SUMMARY

    upstream.windows, upstream.summarise = {"large": 16_000, "small": WINDOW}, summarise
    windows = policy(large="window = 16000", small="window = 4000")
    running, client = await start(transport, window=None, policy=windows, model="large")
    await client.send(*items.history(16, STEP))
    await client.ask("Use the cheap model.", model="small")

    assert list(dict.fromkeys(call.model for call in upstream.summaries)) == ["large", *["small"] * large_fails]
    assert [(event.reason, event.implementation) for event in await events(running)] == [("model_downshift", "summary")]
    assert "unsummarised" not in checkpoint_in(upstream.turns[-1])
    assert not any(turn.refusal for turn in upstream.turns)


async def test_a_downshift_shrinks_a_checkpoint_made_for_the_larger_window(start, upstream):
    upstream.windows = {"large": 40_000, "small": WINDOW}
    windows = policy(large="window = 40000", small="window = 4000")
    _, client = await start(window=None, policy=windows, model="large")
    pastes = [items.user(items.filler(2_000, number)) for number in range(4)]
    await client.send(items.user(TASK), *pastes, *items.history(30, 1_000)[1:])
    assert upstream.turns[-1].tokens > 2 * WINDOW
    await client.step(20, model="small")
    assert TASK in upstream.turns[-1].text
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals


@pytest.mark.parametrize("producer", ["remote_v1", "remote_v2"])
@by_doors("responses")
async def test_an_opaque_item_goes_only_to_models_that_can_read_it(door, upstream, producer):
    upstream.families = {"old": "1", "twin": "1", "new": "2"}
    hashes = {model: f'comp_hash = "{family}"' for model, family in upstream.families.items()}
    client = await door.open(policy=policy(f'producer = "{producer}"', **hashes), model="old")
    await until_compacted(client, upstream)
    await client.step(20, model="twin")
    assert extends(upstream.turns[-1], upstream.turns[-2])

    await client.step(20, model="new")
    assert of_type(upstream.turns[-1].items, "compaction")
    assert [event.reason for event in await events(door.proxy)] == ["context_limit", "comp_hash_changed"]
    await door.restart()
    await client.step(20, model="old")
    assert not upstream.refusals


async def test_a_summary_suits_any_model(start, upstream):
    _, client = await start(policy=policy(old='comp_hash = "1"', new='comp_hash = "2"'), model="old")
    made = await until_compacted(client, upstream)
    assert window_of(await client.step(20, model="new")) == window_of(made)


async def test_a_downshift_that_does_not_overflow_at_once_keeps_its_reason(start, upstream):
    upstream.windows = {"large": 16_000, "small": WINDOW}
    windows = "[models.large]\nwindow = 16000\n[models.small]\nwindow = 4000"
    running, client = await start(window=None, policy=windows, model="large")
    await client.send(*items.history(7, STEP))
    client.fields["model"] = "small"
    await until_compacted(client, upstream, 20)
    assert [call.model for call in upstream.summaries] == ["large"]
    assert [event.reason for event in await events(running)] == ["model_downshift"]


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_model_list_that_failed_is_asked_for_again(start, upstream, monkeypatch, status):
    monkeypatch.setattr("foldline.upstream.windows._LISTING_RETRY", 0.01)
    upstream.dialect, upstream.script, upstream.window = "vllm", plain_loop, WINDOW
    upstream.intercept = lambda call: error_answer(status, "Loading model") if call.path == "/v1/models" else None
    _, client = await start(window=None)
    await client.send(*items.history(3, STEP))
    assert "/v1/models" in [call.path for call in upstream.requests]
    upstream.intercept = None
    await asyncio.sleep(0.05)
    await client.grow(10, STEP)
    assert checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals


async def test_a_model_list_that_failed_is_not_asked_for_at_every_step(start, upstream, monkeypatch):
    monkeypatch.setattr("foldline.upstream.windows._LISTING_RETRY", 600)
    upstream.intercept = lambda call: error_answer(503, "Loading model") if call.path == "/v1/models" else None
    _, client = await start(window=None)
    await client.grow(6, STEP)
    assert [call.path for call in upstream.requests].count("/v1/models") == 1


@pytest.mark.parametrize("form", ["http", "openrouter", "llamacpp"])
async def test_one_requests_output_cap_is_not_taken_from_the_others(start, upstream, agent, form):
    upstream.window, upstream.shared_window, upstream.overflow = 16_000, True, form
    running, client = await start(window=None, max_output_tokens=12_000)
    assert window_of(await client.send(*items.history(10, STEP))) != "0"

    modest = await agent(running.url, max_output_tokens=500)
    assert window_of(await modest.send(*items.history(18, STEP, 1, "Another task."))) == "0"

    refused = len(upstream.refusals)
    greedy = await agent(running.url, max_output_tokens=12_000)
    assert window_of(await greedy.send(*items.history(10, STEP, 2, "A third task."))) != "0"
    assert form == "http" or len(upstream.refusals) == refused, "the window that the error stated is remembered"
