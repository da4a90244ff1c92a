"""Foldline's own calls follow the upstream's rules, and keep its cache where they can."""

import pytest

from tests.behaviour.helpers import RECALL, STEP, checkpoint_in, events, of_type, policy, recall_call, until_compacted
from tests.support import items
from tests.support.dialects import LITE_HEADER, LITE_MARK
from tests.support.upstream import SUMMARY

SCHEMA = {"type": "json_schema", "name": "verdict", "schema": {"type": "object"}}
STRUCTURED = {"format": SCHEMA, "verbosity": "low"}
ASIDE = "Let me read one more file first."


def in_the_format(call):
    return SUMMARY if call.text_format == "text" else '{"verdict": "pass"}'


def update(**settings):
    return {"type": "configuration_update", **settings}


@pytest.mark.parametrize(
    ("transport", "model"), [("history", "gpt-6"), ("chain", "gpt-6.2-sol"), ("websocket", "gpt-6.1-terra")]
)
async def test_a_summary_under_structured_output_keeps_the_cache(start, upstream, transport, model):
    upstream.summarise = in_the_format
    _, client = await start(transport, model=model, text=STRUCTURED)
    for _ in range(2):
        await until_compacted(client, upstream)
        summary = upstream.summaries[-1]
        assert summary.body["text"] == STRUCTURED
        assert summary.cached > 0.6 * summary.tokens
        assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert not any(of_type(turn.items, "configuration_update") for turn in upstream.turns)
    assert not upstream.refusals


@pytest.mark.parametrize("model", ["gpt-5.6", "gpt-4o", "unheard-of"])
async def test_other_models_are_asked_for_a_summary_without_the_format(start, upstream, model):
    _, client = await start(model=model, text=STRUCTURED)
    await until_compacted(client, upstream)
    [summary] = upstream.summaries
    assert summary.body["text"] == {"verbosity": "low"}
    assert not of_type(summary.items, "configuration_update")


@pytest.mark.parametrize("text", [{}, {"text": {"format": {"type": "text"}}}], ids=["unset", "plain"])
async def test_plain_text_needs_no_update(start, upstream, text):
    _, client = await start(model="gpt-6", **text)
    await until_compacted(client, upstream)
    [summary] = upstream.summaries
    assert not of_type(summary.items, "configuration_update")
    assert summary.cached > 0.6 * summary.tokens


async def test_a_history_with_an_update_shows_that_the_model_takes_one(start, upstream):
    upstream.summarise = in_the_format
    _, client = await start(text=STRUCTURED)
    await client.send(update(reasoning={"effort": "low"}), items.user("Go."))
    await until_compacted(client, upstream)
    assert [call.body["text"] for call in upstream.summaries] == [STRUCTURED]
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


async def test_a_format_that_an_update_set_binds_the_turns_and_not_the_summary(start, upstream):
    upstream.summarise = in_the_format
    _, client = await start()
    await client.send(update(text={"format": SCHEMA}), items.user("Go."))
    for _ in range(2):
        await until_compacted(client, upstream)
        assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert {turn.text_format for turn in upstream.turns} == {"json_schema"}
    assert not upstream.refusals


async def test_the_update_for_plain_text_never_lies_next_to_the_clients(start, upstream):
    upstream.summarise = in_the_format
    _, client = await start(model="gpt-6", text=STRUCTURED, policy=policy("budgets.recent_steps = 0"))
    steps = [[*items.tool_step(items.filler(STEP, n)), update(reasoning={"effort": "low"})] for n in range(8)]
    await client.send(items.user("Go."), *(item for step in steps for item in step), items.user("Go on."))
    assert [call.body["text"] for call in upstream.summaries] == [STRUCTURED] * 2  # one for each piece
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


async def test_where_the_update_is_refused_the_format_is_dropped(start, upstream):
    upstream.summarise, upstream.configuration_update = in_the_format, False
    _, client = await start(model="gpt-6", text=STRUCTURED)
    await until_compacted(client, upstream)
    assert [(call.body["text"], bool(call.refusal)) for call in upstream.summaries] == [
        (STRUCTURED, True),
        ({"verbosity": "low"}, False),
    ]
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


@pytest.mark.parametrize("producer", ["summary", "remote_v1", "remote_v2"])
async def test_own_calls_leave_out_the_options_of_a_background_request(start, upstream, producer):
    options = {"background": True, "stream": False, "background_options": {"completion_window": "24h"}}
    running, client = await start("chain", policy=policy(f'producer = "{producer}"'), **options)
    assert (await client.send(*items.history(12, STEP), check=False)).body["status"] == "queued"
    assert not upstream.refusals
    assert [event.implementation for event in await events(running)] == [producer]
    assert upstream.turns[-1].body["background_options"] == options["background_options"]


@pytest.mark.parametrize("tools", [[], None], ids=["empty", "absent"])
async def test_a_summary_request_without_tools_has_no_tool_choice(start, upstream, tools):
    _, client = await start(tools=tools)
    if tools is None:
        del client.fields["tools"]
    await client.send(*items.history(12, STEP))
    assert ["tool_choice" in call.body for call in upstream.summaries] == [False] * 2  # one for each piece
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


async def test_a_summary_request_forbids_tools_that_were_given_as_an_item(start, upstream):
    _, client = await start(tools=[])
    await client.send({"type": "additional_tools", "role": "developer", "tools": [items.SHELL]}, items.user("Go."))
    await until_compacted(client, upstream)
    assert [call.callable_tools for call in upstream.summaries] == [[]]


async def test_a_refusal_of_tool_choice_is_retried_without_it(start, upstream):
    upstream.tool_choices = ()
    _, client = await start()
    await until_compacted(client, upstream)
    assert [call.body.get("tool_choice") for call in upstream.summaries] == ["none", None]
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


def goes_on_working(call):
    return [items.assistant(ASIDE), items.function_call("shell", command="cat notes.txt")]


@pytest.mark.parametrize("given_as", ["field", "item"])
async def test_an_answer_with_a_tool_call_is_asked_for_again_without_tools(start, upstream, given_as):
    upstream.summarise = lambda call: goes_on_working(call) if call.tool_names else SUMMARY
    _, client = await start(tools=[items.SHELL] * (given_as == "field"))
    if given_as == "item":
        await client.send({"type": "additional_tools", "role": "developer", "tools": [items.SHELL]}, items.user("Go."))
    for _ in range(2):
        await until_compacted(client, upstream)
        assert ASIDE not in upstream.turns[-1].text
        assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert [call.tool_names for call in upstream.summaries[:2]] == [["shell"], []]
    assert not upstream.refusals


@pytest.mark.parametrize(
    "call",
    [
        items.function_call("shell", command="ls"),
        recall_call("value"),
        {"type": "custom_tool_call", "id": "ctc_1", "call_id": "call_1", "name": "patch", "input": "x"},
    ],
    ids=["function", "recall", "custom"],
)
async def test_words_beside_a_tool_call_are_never_the_summary(start, upstream, call):
    upstream.summarise = lambda _: [items.assistant(ASIDE), call]
    running, client = await start()
    await client.send(*items.history(12, STEP))
    assert ASIDE not in upstream.turns[-1].text
    assert [event.implementation for event in await events(running)] == ["baseline"]
    assert len(upstream.summaries) == 4  # two tries for each of two pieces


def lite(transport):
    """What a Lite client sends. A frame bears the mark in its body, since a handshake is for many models."""
    fields = {"model": "gpt-6", "reasoning": {"effort": "high", "context": "all_turns"}, "parallel_tool_calls": False}
    if transport == "history":
        return fields | {"headers": {LITE_HEADER: "true"}}
    return fields | {"client_metadata": {LITE_MARK: "true"}}


lite_ways = pytest.mark.parametrize("transport", ["history", "websocket", "bridged"])


@lite_ways
@pytest.mark.parametrize("producer", ["summary", "remote_v1", "remote_v2"])
async def test_every_call_for_a_lite_client_is_lite(start, upstream, transport, producer):
    running, client = await start(transport, policy=policy(f'producer = "{producer}"'), **lite(transport))
    await until_compacted(client, upstream)
    upstream.queue(recall_call("value"))
    await client.step(20)
    assert RECALL in upstream.turns[-1].tool_names
    assert not upstream.refusals
    assert [call for call in upstream.calls if not call.lite] == []
    assert [event.implementation for event in await events(running)] == [producer]


@lite_ways
@pytest.mark.parametrize(("model", "is_lite"), [("gpt-5.4-mini", False), ("gpt-5.5", False), ("gpt-5.6", True)])
async def test_the_lite_mark_goes_only_to_a_summary_model_that_is_lite(start, upstream, transport, model, is_lite):
    _, client = await start(transport, policy=policy(f'summary_model = "{model}"'), **lite(transport))
    await until_compacted(client, upstream)
    assert [(call.model, call.lite, call.refusal) for call in upstream.summaries] == [(model, is_lite, None)]
    assert is_lite or LITE_MARK.encode() not in upstream.summaries[0].raw
    assert all(turn.lite for turn in upstream.turns)


@pytest.mark.parametrize("transport", ["websocket", "bridged"])
async def test_the_lite_mark_is_each_frames_own(start, upstream, transport):
    _, client = await start(transport, model="gpt-5.5")
    await client.step(**lite(transport))
    await until_compacted(client, upstream)
    assert [call.lite for call in upstream.calls] == [True] + [False] * (len(upstream.calls) - 1)
