"""Conversations in the Messages API stay valid, and cached, past the window."""

import anthropic
import pytest

from tests.behaviour.helpers import (
    NOW,
    RECALL,
    STEP,
    checkpoint_in,
    conversation_of,
    policy,
    recall_call,
    recalled,
    until_compacted,
    window_of,
)
from tests.support import items
from tests.support.agent import TASK
from tests.support.messages import shapes
from tests.support.upstream import MODEL, error_answer

BOTH = pytest.mark.parametrize("transport", ["messages", "messages_plain"])
FACT = "the vault opens with marmalade sandwiches"
HOUR = {"type": "ephemeral", "ttl": "1h"}


def blocks(call, kind=None):
    return [block for _, _, block in shapes.located(call.body["messages"]) if kind in (None, block["type"])]


def markers(call):
    return [block["cache_control"] for block in blocks(call) if "cache_control" in block]


def shell():
    return items.function_call("shell", command="ls")


@BOTH
async def test_a_long_conversation_is_never_refused(start, upstream, transport):
    _, client = await start(transport)
    client.native.environment = "The working directory is /srv/app."
    await client.grow(24, STEP)

    assert not upstream.refusals
    assert len(set(map(window_of, client.replies))) >= 3 and len(set(map(conversation_of, client.replies))) == 1
    last = upstream.turns[-1]
    assert checkpoint_in(last) and TASK in last.text
    assert ["/srv/app" in str(each) for each in last.body["messages"] if each["role"] == "system"] == [True]


async def test_only_thinking_from_after_the_checkpoint_is_sent(start, upstream):
    _, client = await start()
    await until_compacted(client, upstream)
    await client.grow(2, 10)
    assert [len(blocks(call, "thinking")) for call in upstream.turns[-3:]] == [0, 1, 2]


async def test_a_client_that_strips_its_thinking_keeps_its_checkpoint(start, upstream):
    _, client = await start()
    reply = await until_compacted(client, upstream)
    client.native.drops_reasoning = True
    assert window_of(await client.step(10)) == window_of(reply) and not upstream.refusals


@pytest.mark.parametrize("ttl", [None, "1h"])
async def test_the_replacement_is_marked_and_cached(start, upstream, ttl):
    upstream.messages.cache_floor = 100
    _, client = await start()
    client.native.ttl = ttl
    await until_compacted(client, upstream)
    installed = upstream.turns[-1]
    await client.step(10)
    assert [marker.get("ttl") for marker in markers(upstream.turns[-1])] == [ttl, ttl]
    assert upstream.turns[-1].cached == pytest.approx(installed.tokens, rel=0.02)


async def test_a_client_with_four_markers_keeps_them_all(start, upstream):
    _, client = await start(cache_control={"type": "ephemeral"})
    await until_compacted(client, upstream)
    await client.step(10)
    last = upstream.turns[-1]
    assert len(markers(last)) == 1 and "cache_control" in blocks(last)[-1] and not upstream.refusals


async def test_the_marker_lasts_as_long_as_one_after_it(start, upstream):
    _, client = await start(cache_control=HOUR)
    client.native.marks = False
    await until_compacted(client, upstream)
    assert markers(upstream.turns[-1]) == [HOUR] and not upstream.refusals


async def test_a_summary_of_a_prefix_reads_the_cache(start, upstream):
    upstream.messages.cache_floor = 100
    _, client = await start(window=12_000)
    client.native.environment = "The working directory is /srv/app."
    await client.grow(45, STEP)
    assert len(upstream.summaries) >= 2 and not upstream.refusals
    for call in upstream.summaries:
        assert call.cached > call.tokens - 300 and "tool_choice" not in call.body


async def test_a_model_that_calls_a_tool_is_asked_again_with_none(start, upstream):
    upstream.summarise = lambda call: [shell()] if call.callable_tools else "The note."
    _, client = await start()
    await until_compacted(client, upstream)
    assert "The note." in checkpoint_in(upstream.turns[-1]) and not upstream.refusals


async def test_another_model_is_sent_no_thinking_and_no_system_message(start, upstream):
    _, client = await start(policy=policy('summary_model = "small"'))
    client.native.environment = "The working directory is /srv/app."
    await until_compacted(client, upstream)
    (call,) = upstream.summaries
    assert call.model == "small" and "/srv/app" in call.text and not call.refusal
    assert not blocks(call, "thinking") and "system" not in [each["role"] for each in call.body["messages"]]


async def test_rules_follow_the_system_prompt(start, upstream):
    _, client = await start(policy=policy('pinned_rules = ["Never push."]'))
    await until_compacted(client, upstream)
    for call in upstream.calls:
        assert call.body["system"][0]["text"].startswith(shapes.BILLING)
        assert "Never push." in call.body["system"][-1]["text"] and not call.refusal


ROUNDS = {
    "alone": lambda: [[recall_call("vault")], [items.reasoning(), shell()]],
    "after_text": lambda: [
        [items.reasoning(), items.assistant("Let me look."), recall_call("vault")],
        [items.reasoning(), recall_call("marmalade")],
        [items.reasoning(), items.assistant("Found it."), shell()],
    ],
    "beside_a_call": lambda: [[items.reasoning(), recall_call("vault"), shell()]],
    "then_an_answer": lambda: [[items.reasoning(), recall_call("vault")], [items.reasoning(), items.assistant("Yes.")]],
}


@BOTH
@pytest.mark.parametrize("shape", ROUNDS)
async def test_recall_is_hidden_and_split_back(start, proxy, upstream, transport, shape):
    _, client = await start(transport, window=8_000)
    await client.step()
    await client.step(output=FACT)
    await client.grow(4, STEP)
    await client.step(10, headers=NOW)
    upstream.queue(*ROUNDS[shape]())
    reply = await client.step(10)
    assert RECALL.encode() not in reply.raw
    assert reply.response["usage"]["input_tokens"] == upstream.turns[-1].tokens

    client.url = (await proxy(8_000, policy())).url
    await client.grow(2, 10)
    # The fake checks each signature against all that precedes it.
    assert FACT in recalled(upstream.turns[-1])[0] and not upstream.refusals
    assert len(blocks(upstream.turns[-1], "thinking")) >= 2


@BOTH
async def test_a_model_that_recalls_without_end_loses_the_tool_and_goes_on(start, upstream, transport):
    _, client = await start(transport, window=8_000, policy=policy("recall_rounds = 1"))
    await client.grow(4, STEP)
    await client.step(10, headers=NOW)
    upstream.queue(*([items.reasoning(), recall_call("vault")] for _ in range(2)))
    reply = await client.step(10)
    assert RECALL not in upstream.turns[-1].tool_names and RECALL.encode() not in reply.raw
    await client.grow(3, 10)
    # Its thinking is bound to the tools, which changed twice.
    assert len(upstream.refusals) == 2 and len(recalled(upstream.turns[-1])) == 2


async def test_a_failure_after_recall_ends_the_stream_in_an_error_event(start, upstream):
    _, client = await start()
    await until_compacted(client, upstream)
    upstream.queue([items.assistant("Let me look."), recall_call("vault")])
    upstream.intercept = lambda call: error_answer(529) if b"Let me look." in call.raw else None
    reply = await client.step(10, check=False)
    assert reply.status == 200 and reply.error["type"] == "overloaded_error"


@BOTH
async def test_a_binding_that_foldline_broke_is_cured_once(start, proxy, upstream, transport):
    _, client = await start(transport, window=8_000)
    await client.grow(4, STEP)
    await client.step(10, headers=NOW)
    await client.grow(2, 10)
    client.url = (await proxy(8_000, policy("recall = false"))).url
    await client.grow(3, 10)
    assert len(upstream.refusals) == 1
    assert [len(blocks(call, "thinking")) for call in upstream.turns[-3:]] == [0, 1, 2]

    await client.step(10, headers=NOW)
    await client.grow(2, 10)
    assert len(upstream.refusals) == 1


async def test_a_binding_that_the_client_broke_is_its_to_see(start, upstream):
    _, client = await start()
    await client.grow(3, 10)
    reply = await client.step(10, check=False, instructions="Something else.")
    assert reply.status == 400 and "bound to a different conversation" in reply.error["message"]


async def test_an_overflow_is_healed(start, upstream):
    upstream.window = 3_000
    _, client = await start(window=100_000)
    await client.grow(12, STEP)
    assert len(upstream.refusals) == 1 and checkpoint_in(upstream.turns[-1])


@BOTH
@pytest.mark.parametrize("output", [[], ["It began to"]])
async def test_an_answer_that_runs_into_the_window_brings_a_compaction(start, upstream, monkeypatch, transport, output):
    _, client = await start(transport, window=100_000)
    await client.grow(8, STEP)
    render = type(upstream.messages).render

    def stopped(api, call, made):
        if call.purpose != "turn" or checkpoint_in(call):
            return render(api, call, made)
        answer = render(api, call, [*map(items.assistant, output)])
        answer["usage"]["output_tokens"] = 3 * len(output)
        return answer | {"stop_reason": "model_context_window_exceeded"}

    monkeypatch.setattr(type(upstream.messages), "render", stopped)
    reply = await client.step(10)
    if output and transport == "messages":  # the client had begun to see it
        assert reply.body["stop_reason"] == "model_context_window_exceeded"
        reply = await client.ask("Go on.")
    assert reply.body["stop_reason"] == "tool_use" and window_of(reply) != "0"


async def test_the_real_sdk_works_past_the_window(proxy, upstream):
    running = await proxy(4_000, policy())
    history = [{"role": "user", "content": TASK}]
    fields = {"model": MODEL, "tools": [shapes.to_tool(items.SHELL)], "thinking": {"type": "adaptive"}}
    async with anthropic.AsyncAnthropic(base_url=running.origin, api_key="sk-ant-test", max_retries=0) as sdk:
        for step in range(20):
            if step in (12, 13):
                upstream.queue([items.reasoning(), items.assistant("Let me look."), recall_call("part")])
            if step % 2:
                answer = await sdk.messages.create(messages=history, max_tokens=1_000, **fields)
            else:
                async with sdk.messages.stream(messages=history, max_tokens=1_000, **fields) as stream:
                    answer = await stream.get_final_message()
            (call,) = [block for block in answer.content if block.type == "tool_use"]
            result = {"type": "tool_result", "tool_use_id": call.id, "content": items.filler(STEP, step)}
            history += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": [result]}]
        counted = await sdk.messages.count_tokens(messages=history, **fields)

    assert counted.input_tokens < 4_500 and len(upstream.summaries) >= 2 and not upstream.refusals
    assert sum(bool(recalled(call)) for call in upstream.turns) >= 3
