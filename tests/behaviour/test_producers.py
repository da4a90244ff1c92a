"""Every producer in the one lifecycle, and what happens when each fails."""

import asyncio

import pytest

from foldline.simulator.rules import Refusal
from foldline.simulator.server import json_answer
from tests.behaviour.helpers import (
    ERROR,
    RECALL,
    STEP,
    TRIGGER,
    WINDOW,
    checkpoint_in,
    events,
    extends,
    fail_a_check,
    meanings,
    of_type,
    policy,
    until_compacted,
    window_of,
)
from tests.policy.helpers import checkpoints, rows, stored_bytes
from tests.support import items
from tests.support.agent import TASK
from tests.support.proxies import eventually
from tests.support.upstream import MODEL, SUMMARY, broken_stream, error_answer

PRODUCERS = ("summary", "baseline", "remote_v1", "remote_v2", "auto", "reset")
CALLING = ("summary", "remote_v1", "remote_v2", "auto")


def using(producer, *lines):
    return policy(f'producer = "{producer}"', *lines)


def own_calls(upstream):
    return [call for call in upstream.calls if call.purpose != "turn"]


def failing(upstream, answer, times=1_000):
    """Foldline's own calls get `answer(call)`, that many times."""
    upstream.intercept = lambda call: answer(call) if call in own_calls(upstream)[:times] else None


async def implementations(running):
    return [event.implementation for event in await events(running)]


@pytest.mark.parametrize("transport", ["history", "chain", "websocket"])
@pytest.mark.parametrize("producer", PRODUCERS)
async def test_each_producer_carries_an_agent_past_the_window(start, upstream, producer, transport):
    running, client = await start(transport, policy=using(producer))
    await fail_a_check(client, upstream)
    await client.grow(18, STEP)

    assert not upstream.refusals
    recorded, last = await events(running), upstream.turns[-1]
    assert len(recorded) >= 2
    expected = "remote_v2" if producer == "auto" else producer
    for event in recorded:
        told = event.status, event.trigger, event.reason, event.implementation, event.phase
        assert told == ("installed", "auto", "context_limit", expected, "mid_turn")
        assert event.tokens_after < 0.5 * WINDOW < 0.85 * WINDOW <= event.tokens_before
    assert len(own_calls(upstream)) == len(recorded) * (producer in CALLING)
    assert list(map(items.text_of, last.items)).count(TASK) == 1
    assert ERROR in checkpoint_in(last)
    assert (SUMMARY in last.text) == (producer == "summary")
    assert len(of_type(last.items, "compaction")) == expected.startswith("remote")


@pytest.mark.parametrize("producer", PRODUCERS)
async def test_checkpoints_name_their_windows_and_count_anew(start, upstream, producer):
    running, client = await start(policy=using(producer))
    first = await until_compacted(client, upstream)
    second = await until_compacted(client, upstream)
    checkpoint = running.store.checkpoint(window_of(second))
    assert window_of(client.replies[0]) == "0"
    assert checkpoint.previous == window_of(first) != checkpoint.id
    assert checkpoint.tokens_after == pytest.approx(upstream.turns[-1].tokens, abs=0.03 * WINDOW)


@pytest.mark.parametrize("producer", PRODUCERS)
async def test_a_history_of_many_windows_arrives_at_once(start, upstream, producer):
    _, client = await start(policy=using(producer))
    upstream.learn(history := items.history(100, STEP))
    await client.send(*history)
    assert not upstream.refusals
    assert upstream.turns[-1].items[0] == history[0]
    assert upstream.turns[-1].items[-1] == history[-1]
    assert len(own_calls(upstream)) == (8 if producer == "summary" else producer in CALLING)


FAILURES = {
    "500": lambda call: error_answer(500),
    "429": lambda call: error_answer(429, headers={"retry-after": "1"}),
    "broken": broken_stream,
    "nonsense": lambda call: json_answer({"output": 7}),
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("producer", CALLING)
async def test_a_failing_producer_costs_quality_and_not_the_request(start, upstream, producer, failure):
    running, client = await start(policy=f"{using(producer)}\nsummary_calls = 1")
    failing(upstream, FAILURES[failure])
    await client.send(*items.history(10, STEP))

    [event] = await events(running)
    assert event.implementation == "baseline"
    assert ("summary" if producer == "auto" else producer) in event.detail
    assert "unsummarised" in checkpoint_in(upstream.turns[-1])
    assert len(own_calls(upstream)) <= {"remote_v2": 3, "auto": 5}.get(producer, 1)


async def test_a_summary_request_is_the_cached_prefix_and_one_message(start, upstream):
    kept = {"prompt_cache_key": "k", "reasoning": {"effort": "high"}, "service_tier": "flex"}
    text = {"format": {"type": "json_object"}, "verbosity": "low"}
    _, client = await start("history_plain", store=True, text=text, max_output_tokens=50, **kept)
    for _ in range(2):
        await until_compacted(client, upstream)
        summary, cached = upstream.summaries[-1], upstream.turns[-2]
        *prefix, prompt = summary.body["input"]
        assert prefix == cached.body["input"][: len(prefix)]
        assert prompt.keys() == {"type", "role", "content"}
        assert prompt["role"] == "user"
        changed = {"stream": True, "store": False, "tool_choice": "none", "text": {"verbosity": "low"}}
        expected = {name: value for name, value in cached.body.items() if name != "max_output_tokens"} | changed
        assert summary.body == expected | {"input": [*prefix, prompt]}
        assert summary.key == client.key
    assert not any("x-foldline-purpose" in turn.headers for turn in upstream.turns)


async def test_a_lone_summary_that_overflows_is_cut_down_but_keeps_the_last_checkpoint(start, upstream):
    upstream.windows = {MODEL: WINDOW, "small": WINDOW}
    running, client = await start(
        window=None, policy=policy('summary_model = "small"', "summary_calls = 1", **{MODEL: "window = 4000"})
    )
    await until_compacted(client, upstream)
    earlier = checkpoint_in(upstream.turns[-1])
    upstream.windows["small"] = 1_500
    await until_compacted(client, upstream)

    *refused, accepted = upstream.summaries[1:]
    sizes = [call.tokens for call in upstream.summaries[1:]]
    assert refused
    assert sizes == sorted(set(sizes), reverse=True)
    assert accepted.model == "small"
    assert checkpoint_in(accepted) == earlier
    assert "characters cut by Foldline" in accepted.text
    assert await implementations(running) == ["summary", "summary"]


@pytest.mark.parametrize("small_fails", [False, True])
async def test_the_summary_model_gives_way_to_the_requests_own(start, upstream, small_fails):
    def summarise(call):
        if small_fails and call.model == "small":
            raise Refusal("The model is overloaded.", code="server_error", status=500)
        return f"Written by {call.model}."

    upstream.summarise = summarise
    _, client = await start(policy=policy('summary_model = "small"'))
    await until_compacted(client, upstream)
    assert [call.model for call in upstream.summaries] == ["small", *[MODEL] * small_fails]
    assert f"Written by {MODEL if small_fails else 'small'}." in checkpoint_in(upstream.turns[-1])
    assert {turn.model for turn in upstream.turns} == {MODEL}


@pytest.mark.parametrize(
    "answer",
    [
        lambda: " \n",
        lambda: items.assistant("") | {"content": [{"type": "refusal", "refusal": "I can't help with that."}]},
        lambda: items.function_call("shell", command="ls"),
    ],
    ids=["blank", "refusal", "tool_call"],
)
async def test_an_answer_that_is_no_summary_leaves_the_last_one_in_place(start, upstream, answer):
    running, client = await start()
    await until_compacted(client, upstream)
    upstream.summarise = lambda call: answer()
    await until_compacted(client, upstream)
    assert await implementations(running) == ["summary", "baseline"]
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


async def test_a_summary_longer_than_the_window_is_cut(start, upstream):
    upstream.summarise = lambda call: f"Opening words. {items.filler(2 * WINDOW)} Closing words."
    _, client = await start()
    await until_compacted(client, upstream)
    assert upstream.turns[-1].tokens < 0.5 * WINDOW
    assert "Opening words." in upstream.turns[-1].text
    assert "Closing words." in upstream.turns[-1].text


async def test_a_summary_is_prepared_ahead_and_no_request_waits_for_it(start, upstream):
    release = asyncio.Event()

    async def slow(call):
        await release.wait()
        return SUMMARY

    upstream.summarise = slow
    running, client = await start(window=8_000, policy="default")
    await client.step()
    async with asyncio.timeout(20):
        while upstream.turns[-1].tokens < 0.88 * 8_000:
            assert not upstream.summaries or upstream.turns[-1].tokens >= 0.68 * 8_000
            await client.step(300)
    await eventually(lambda: upstream.summaries)
    assert not checkpoint_in(upstream.turns[-1])

    release.set()
    await until_compacted(client, upstream, 100)
    assert len(upstream.summaries) == 1
    assert await implementations(running) == ["summary"]
    seen = meanings(upstream.summaries[0].items + upstream.turns[-1].items)
    assert all(item in seen for item in meanings(client.history[:-2])), "each step is summarised or still in view"


async def test_a_prepared_summary_is_not_installed_before_it_is_needed(start, upstream):
    _, client = await start(window=8_000, policy="default")
    await until_compacted(client, upstream, 200)
    assert upstream.turns[-2].tokens > 0.80 * 8_000


async def test_a_prepared_summary_is_stored_unreadable_and_serves_another_replica(start, upstream, tmp_path):
    running, client = await start(window=8_000, policy="default")
    await client.send(*items.history(13, STEP))
    await client.step(20)
    await eventually(lambda: any(draft["material"] for draft in rows(tmp_path, "drafts")))
    await running.flush()
    assert not checkpoints(tmp_path)
    assert SUMMARY[:30].encode() not in stored_bytes(tmp_path)

    client.url = (await start(window=8_000, policy="default"))[0].url
    await until_compacted(client, upstream, 300)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert len(upstream.summaries) == 1


async def test_with_no_recent_steps_one_checkpoint_costs_one_summary(start, upstream):
    running, client = await start(window=8_000, policy="[defaults]\nbackground = true\nbudgets.recent_steps = 0")
    await client.send(*items.history(11, STEP))
    await until_compacted(client, upstream, 150)
    assert await implementations(running) == ["summary"]
    assert len(upstream.summaries) == 1


async def test_identical_requests_share_one_summary_which_outlives_its_client(start, upstream, agent):
    release = asyncio.Event()

    async def slow(call):
        await release.wait()
        return SUMMARY

    upstream.summarise = slow
    running, first = await start(policy="defaults.summary_calls = 1")
    history = items.history(12, STEP)
    leaving = asyncio.create_task(first.send(*history))
    await eventually(lambda: upstream.summaries)
    others = [asyncio.create_task((await agent(running.url)).send(*history)) for _ in range(3)]
    leaving.cancel()
    await asyncio.wait([leaving])
    await first.request("GET", "/models")
    release.set()
    replies = await asyncio.gather(*others)

    assert [call.cancelled for call in upstream.summaries] == [False]
    assert len(set(map(window_of, replies))) == 1
    assert [SUMMARY in turn.text for turn in upstream.turns] == [True] * 3


async def test_remote_v1_trims_tool_outputs_to_fit_before_it_asks(start, upstream):
    running, client = await start(policy=using("remote_v1"))
    await client.send(items.user(TASK), *items.tool_step(items.filler(WINDOW + 500)), *items.history(2, STEP)[1:])
    [call] = own_calls(upstream)
    assert (call.path, call.purpose, call.refusal) == ("/v1/responses/compact", "compact", None)
    assert await implementations(running) == ["remote_v1"]


async def test_remote_v1_filters_what_comes_back(start, upstream):
    opaque = items.compaction()
    stale = [items.developer("Stale orders."), items.user("<environment_context>stale</environment_context>")]
    output = [*stale, items.user(TASK), *items.tool_step("stale output"), TRIGGER, items.assistant("Kept."), opaque]
    failing(upstream, lambda call: json_answer({"id": "resp_1", "object": "response.compaction", "output": output}))
    _, client = await start(policy=using("remote_v1"))
    await until_compacted(client, upstream)

    last = upstream.turns[-1]
    assert "stale" not in last.text.lower()
    assert last.text.count(TASK) == last.text.count("Kept.") == 1
    assert [item["encrypted_content"] for item in of_type(last.items, "compaction")] == [opaque["encrypted_content"]]


@pytest.mark.parametrize("producer", ["remote_v1", "remote_v2"])
async def test_the_next_remote_compaction_reads_the_last_ones_item(start, upstream, producer):
    _, client = await start(policy=using(producer))
    await until_compacted(client, upstream)
    [first] = of_type(upstream.turns[-1].items, "compaction")
    await until_compacted(client, upstream)
    assert of_type(own_calls(upstream)[-1].items, "compaction") == [first]
    assert first not in upstream.turns[-1].items


@pytest.mark.parametrize(("breaks", "implementation"), [(2, "remote_v2"), (3, "baseline")])
async def test_remote_v2_retries_a_broken_stream_twice(start, upstream, breaks, implementation):
    done = {"type": "response.output_item.done", "output_index": 0, "item": items.compaction()}
    failing(upstream, lambda call: broken_stream(call, done), breaks)
    running, client = await start(policy=using("remote_v2"))
    await client.send(*items.history(10, STEP))
    assert [call.body["input"][-1] for call in own_calls(upstream)] == [TRIGGER] * 3
    assert await implementations(running) == [implementation]
    assert done["item"] not in upstream.turns[-1].items


@pytest.mark.parametrize("count", [0, 2])
async def test_remote_v2_wants_exactly_one_item(start, upstream, count):
    output = [items.assistant("Here you are."), *(items.compaction() for _ in range(count))]
    failing(upstream, lambda call: json_answer({"id": "resp_1", "status": "completed", "output": output}))
    running, client = await start(policy=using("remote_v2"))
    await client.send(*items.history(10, STEP))
    assert await implementations(running) == ["baseline"]
    assert not of_type(upstream.turns[-1].items, "compaction")


@pytest.mark.parametrize(
    ("switches", "implementation", "wasted"),
    [
        ({"compaction_trigger": False}, "remote_v1", 1),
        ({"compaction_trigger": False, "compact_endpoint": False}, "summary", 2),
    ],
)
async def test_auto_learns_what_the_provider_lacks(start, upstream, switches, implementation, wasted):
    vars(upstream).update(switches)
    running, client = await start(policy=using("auto"))
    for _ in range(3):
        await until_compacted(client, upstream)
    assert await implementations(running) == [implementation] * 3
    assert len(upstream.refusals) == wasted


async def test_auto_returns_to_the_provider_after_a_passing_failure(start, upstream):
    failing(upstream, lambda call: error_answer(429), times=2)
    running, client = await start(policy=using("auto"))
    for _ in range(2):
        await until_compacted(client, upstream)
    assert await implementations(running) == ["summary", "remote_v2"]
    assert SUMMARY in own_calls(upstream)[-1].text


async def test_reset_leaves_the_users_words_and_the_newest_step(start, upstream):
    _, client = await start(policy=using("reset"))
    await until_compacted(client, upstream)
    task, _, *step = upstream.turns[-1].items
    assert [task, *step] == [client.history[0], *client.history[-5:-2]]
    assert RECALL in upstream.turns[-1].tool_names
    await client.step(20)
    assert extends(*upstream.turns[:-3:-1])


async def test_a_summary_that_fails_in_the_background_is_tried_again(start, upstream):
    failing(upstream, lambda call: error_answer(500), times=1)
    running, client = await start(window=8_000, policy="default")
    await until_compacted(client, upstream, 300)
    assert await implementations(running) == ["summary"]


async def test_the_providers_item_outlasts_a_compaction_that_failed(start, upstream):
    _, client = await start(policy=using("remote_v1"))
    await until_compacted(client, upstream)
    opaque = of_type(upstream.turns[-1].items, "compaction")
    failing(upstream, lambda call: error_answer(500))
    await until_compacted(client, upstream)
    assert of_type(upstream.turns[-1].items, "compaction") == opaque != []


@pytest.mark.parametrize("tokens", [3_000, 5_000])
async def test_a_providers_item_that_crowds_the_window_costs_neither_the_rules_nor_a_call_each_step(
    start, upstream, tokens
):
    upstream.compaction = lambda call: items.compaction(tokens)
    _, client = await start(policy=using("remote_v2"))
    await client.grow(18, STEP)
    assert all(TASK in turn.text for turn in upstream.turns)
    assert len(own_calls(upstream)) <= 5


async def test_remote_v2_retains_the_users_messages_within_64000_tokens(start, upstream):
    _, client = await start(window=400_000, policy=using("remote_v2"))
    paste = items.filler(4_000)
    said = [item for number in range(25) for item in (items.user(f"{number} {paste}"), items.assistant("Read."))]
    await client.send(*said, *items.history(20, 1_000), headers={"x-foldline-compact": "now"})
    given = upstream.turns[-1].items
    retained = given[: given.index(of_type(given, "compaction")[0])]
    assert 50_000 < items.input_tokens({"input": retained}) <= 64_100


async def test_the_economy_preset_compacts_early_and_calls_no_model(start, upstream):
    running, client = await start(window=64_000, policy="economy")
    await client.grow(20, 2_000)
    assert [(event.reason, event.implementation) for event in await events(running)] == [("growth", "baseline")] * 2
    assert not own_calls(upstream)


async def test_summaries_prepared_for_more_conversations_than_the_cache_holds_are_each_paid_for_once(
    proxy, agent, upstream
):
    url = (await proxy(cache_mb=1)).url
    clients = [await agent(url, seed=seed) for seed in range(7)]
    while waiting := [
        each for each in clients if not each.replies or each.replies[-1].headers["x-foldline-window"] == "0"
    ]:
        for client in waiting:
            await client.step(250)
    assert len(upstream.summaries) == len(clients)
    assert not upstream.refusals
