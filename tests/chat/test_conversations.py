"""Chat conversations go on past the window, on every kind of server."""

import json

import openai
import pytest
from aiohttp import web

from tests.behaviour.helpers import (
    IN_ORDER,
    NOW,
    STEP,
    WINDOW,
    checkpoint_in,
    conversation_of,
    extends,
    policy,
    recall_call,
    until_compacted,
    window_of,
)
from tests.support import items
from tests.support.agent import TASK
from tests.support.chat import shapes
from tests.support.upstream import MODEL, SUMMARY, error_answer

DIALECTS = [None, "deepseek", "openrouter", "gemini"]


@pytest.mark.parametrize("transport", ["chat_plain", "chat_strict"])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_no_request_is_refused_and_the_prefix_holds_within_a_window(start, upstream, transport, dialect):
    upstream.window = 2 * WINDOW  # only the order of messages is at stake
    client = await start(transport, dialect, policy=policy('pinned_rules = ["Deploy on Tuesdays."]'))
    for turn in range(3):
        await client.grow(6, STEP)
        await client.finish()
        await client.ask(f"Now part {turn}. {items.filler(900, turn)}")

    assert not upstream.refusals and len(upstream.summaries) > 2
    last = upstream.turns[-1]
    assert TASK in last.text and SUMMARY in checkpoint_in(last) and last.raw.count(b"Deploy on Tuesdays.") == 1
    windows = list(map(window_of, client.replies))
    for at in range(1, len(windows)):
        before, after = (turn.body["messages"] for turn in upstream.turns[at - 1 : at + 1])
        assert windows[at] != windows[at - 1] or after[: len(before)] == before


async def test_a_restart_changes_no_message(start, proxy, upstream):
    client = await start("chat_strict", "deepseek")
    upstream.script = lambda call: [
        items.reasoning(),
        items.assistant("Two at once."),
        *(items.function_call("shell", command=f"cat {name}_{call.tokens}") for name in "ab"),
    ]
    await client.grow(2, 100)
    await client.step(WINDOW)  # these results are cut, so the checkpoint holds the step
    before = upstream.turns[-1]
    client.url = (await proxy(WINDOW, IN_ORDER)).url
    await client.step(10)
    assert window_of(client.replies[-1]) == window_of(client.replies[-2]) != "0"
    assert upstream.turns[-1].body["messages"][:-3] == before.body["messages"]
    assert not upstream.refusals


@pytest.mark.parametrize("most_calls", [1, 8])
@pytest.mark.parametrize("steps", [8, 30])
async def test_a_long_history_that_arrives_at_once_is_summarised_under_strict_roles(start, upstream, steps, most_calls):
    client = await start("chat_strict", policy=policy(f"summary_calls = {most_calls}"))
    await client.send(*items.history(steps, STEP))
    assert SUMMARY in checkpoint_in(upstream.turns[-1]) and not upstream.refusals


async def test_bytes_pass_untouched_until_a_checkpoint_and_usage_stays_unseen(start, upstream):
    client = await start()
    sent = json.dumps(client.written(client.fields | {"input": [items.user(TASK)]}), indent=3).encode()
    await client.request("POST", "/chat/completions", sent)
    assert upstream.turns[-1].raw == sent

    reply = await until_compacted(client, upstream)
    assert upstream.turns[-1].body["stream_options"] == {"include_usage": True}
    assert b"usage" not in reply.raw
    asked = await client.step(stream_options={"include_usage": True})
    assert asked.response["usage"]["input_tokens"] == upstream.turns[-1].tokens


async def test_a_server_that_refuses_stream_options_is_not_sent_them_again(start, upstream):
    def refuse(call):
        return error_answer(422, "stream_options: extra field") if "stream_options" in call.body else None

    client, upstream.intercept, upstream.chat.usage_on_choice = await start(), refuse, True
    await until_compacted(client, upstream)
    seen = len(upstream.requests)
    await client.step(10)
    assert len(upstream.requests) == seen + 1 and SUMMARY in checkpoint_in(upstream.turns[-1])


async def test_a_summary_repeats_the_request_and_forbids_tools_only_if_one_is_called(start, upstream):
    upstream.summarise = lambda call: items.function_call("shell", command="ls") if call.callable_tools else SUMMARY
    client = await start("chat_strict", max_output_tokens=20, stop=["Observation:"], prompt_cache_key="mine")
    await until_compacted(client, upstream)
    first, second = upstream.summaries
    assert (first.body.get("tool_choice"), second.body["tool_choice"]) == (None, "none")
    assert first.cached > first.tokens // 2 and first.body["prompt_cache_key"] == "mine"
    assert not first.body.keys() & {"stop", "max_completion_tokens"}
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


async def test_a_trailing_reminder_breaks_neither_the_conversation_nor_its_checkpoint(start, proxy, upstream):
    upstream.script = lambda call: f"Here is the change. {items.filler(100, call.tokens)}"
    client = await start(tools=[])
    client.native.reminder = "Reply with edit blocks."
    for turn in range(24):
        if turn == 18:
            await client.running.flush()
            client.url = (await proxy(WINDOW, IN_ORDER)).url
        await client.ask(f"Change {turn}. {items.filler(150, turn)}", headers=NOW if turn == 5 else None)
        assert turn < 5 or checkpoint_in(upstream.turns[-1])
        assert upstream.turns[-1].body["messages"][-1] == {"role": "system", "content": client.native.reminder}
        assert upstream.turns[-1].raw.count(b"edit blocks") == 1 and "tools" not in upstream.turns[-1].body
    assert len(set(map(conversation_of, client.replies))) == 1
    assert 1 <= len(set(map(window_of, client.replies))) - 1 == len(upstream.summaries) <= 4


async def test_a_reminder_inside_the_last_message_does_not_either(start, upstream):
    upstream.script = lambda call: f"Here is the change. {items.filler(100, call.tokens)}"
    client = await start("chat_strict", tools=[])
    await client.ask("Here is an example.")
    client.native.reminder = "Reply with edit blocks."
    for turn in range(24):
        await client.ask(f"Change {turn}. {items.filler(150, turn)}")
    assert len(set(map(conversation_of, client.replies))) == 1
    assert 1 <= len(upstream.summaries) <= 4 and not upstream.refusals


async def test_an_azure_deployment_gets_its_summaries_too(proxy, agent, upstream):
    running = await proxy(WINDOW, IN_ORDER, upstream=f"{upstream.origin}/openai/v1")
    client = await agent(running.url.removesuffix("/v1"), "chat")
    client.native.path = "/openai/deployments/mine/chat/completions?api-version=2026-01-01"
    await until_compacted(client, upstream)
    upstream.queue([items.assistant("Wait."), recall_call("value")])
    reply = await client.step(10)
    assert reply.raw.count(b"prompt_filter_results") == 1
    assert upstream.summaries and {call.request.path_qs for call in upstream.calls} == {client.native.path}


async def test_several_choices_are_compacted_without_a_hidden_tool(start, upstream):
    client = await start(n=2)
    await until_compacted(client, upstream)
    assert (upstream.turns[-1].tool_names, upstream.turns[-1].body["n"]) == (["shell"], 2)
    assert "n" not in upstream.summaries[0].body


@pytest.mark.parametrize("form", ["plain", "chunk", "event"])
async def test_an_error_in_mid_stream_reaches_the_client_once(start, upstream, form):
    client = await start()
    await until_compacted(client, upstream)
    upstream.chat.fail_after, upstream.chat.error_form, seen = 2, form, len(upstream.turns)
    reply = await client.step(10, check=False)
    assert (reply.status, reply.error["message"], len(upstream.turns)) == (200, "Overloaded", seen + 1)
    upstream.chat.fail_after = None
    assert window_of(await client.step(10)) == window_of(reply)


@pytest.mark.parametrize("form", ["vllm", "deepseek", "gemini", "llamacpp", "openrouter", "stream"])
async def test_an_overflow_is_healed_unseen(start, upstream, form):
    upstream.window, upstream.overflow = WINDOW, form
    client = await start("chat_strict", window=None)
    await client.grow(12, STEP)
    assert upstream.refusals and SUMMARY in checkpoint_in(upstream.turns[-1])


@pytest.mark.parametrize("field", ["context_window", "max_context_length"])
async def test_groq_and_mistral_list_their_windows(start, upstream, field):
    listing = {"data": [{"id": "other", field: 99_000}, {"id": MODEL, field: WINDOW}]}
    upstream.window = WINDOW
    upstream.intercept = lambda call: web.json_response(listing) if call.path == "/v1/models" else None
    client = await start(window=None)
    await client.grow(12, STEP)
    assert upstream.summaries and not upstream.refusals


@pytest.mark.parametrize(
    "messages", ["Hello.", None, [7, {"role": ["user"]}, {"role": "assistant", "tool_calls": [1]}]]
)
async def test_a_body_that_makes_no_sense_goes_upstream_unchanged(start, upstream, messages):
    client, sent = await start(), json.dumps({"model": MODEL, "messages": messages, "stream": True}).encode()
    assert (await client.request("POST", "/chat/completions", sent)).status == 400
    assert upstream.requests[-1].raw == sent


@pytest.mark.parametrize("streams", [True, False])
async def test_the_openai_sdk_goes_past_the_window_and_never_sees_recall(proxy, upstream, streams):
    messages = [{"role": "system", "content": "Be careful."}, {"role": "user", "content": TASK}]
    fields = {"model": MODEL, "messages": messages, "tools": [shapes.nested(items.SHELL | {"strict": True})]}
    async with openai.AsyncOpenAI(base_url=(await proxy(WINDOW, IN_ORDER)).url, api_key="sk-test") as sdk:

        async def step():
            if streams:
                async with sdk.chat.completions.stream(**fields) as stream:
                    said = (await stream.get_final_completion()).choices[0].message
            else:
                said = (await sdk.chat.completions.create(**fields)).choices[0].message
            (call,) = said.tool_calls
            output = items.filler(STEP, len(messages))
            messages.extend([said.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": output}])
            return said

        while not upstream.summaries:
            await step()
        shell = items.function_call("shell", command="ls")
        upstream.queue(
            [items.assistant("Let me check."), recall_call("value")],
            [items.assistant("Found it."), recall_call("file"), shell],
        )
        said, resumed = await step(), upstream.turns[-1]
        await step()
    assert (said.role, said.content) == ("assistant", "Let me check.\n\nFound it.")
    assert said.tool_calls[0].function.name == "shell"
    assert extends(upstream.turns[-1], resumed) and not upstream.refusals
