"""Counting, on-demand compaction, Claude Code's habits, and what passes through."""

import json

import pytest
from aiohttp import web

from tests.behaviour.helpers import (
    NOW,
    STEP,
    checkpoint_in,
    conversation_of,
    conversations,
    events,
    policy,
    turns,
    until_compacted,
    window_of,
)
from tests.support import items
from tests.support.disk import readable_bytes
from tests.support.messages.rules import COMPACT_BETA, CONTEXT_BETA
from tests.support.native import without
from tests.support.upstream import SUMMARY, error_answer

CLAUDE_CODE = {"user-agent": "claude-cli/2.1.358 (external, cli)", "x-claude-code-session-id": "s-1"}
AUTO = policy('producer = "auto"')


def user_id(session, device="d-1"):
    return {"user_id": json.dumps({"device_id": device, "account_uuid": "", "session_id": session})}


def next_body(client, *new):
    answers = [items.function_output(call, "ok") for call in client.open_calls]
    return client.written(client.fields | {"input": [*client.history, *answers, *new]})


async def count(client, body):
    return await client.request("POST", "/messages/count_tokens", without(body, "max_tokens", "stream", "metadata"))


@pytest.mark.parametrize("named", [{}, {"metadata": user_id("s-1")}])
async def test_count_tokens_answers_for_what_the_model_would_be_sent(start, upstream, named):
    running, client = await start(policy=policy('pinned_rules = ["Never push."]'), **named)
    await until_compacted(client, upstream)
    await client.step(10)
    before, body = await conversations(running), next_body(client)
    counted = await count(client, body)
    assert await conversations(running) == before
    await client.post_native(body)
    assert counted.body == {"input_tokens": upstream.turns[-1].tokens}


async def test_count_tokens_changes_nothing_else(start, upstream):
    _, client = await start()
    for raw, status in ((b'{"model":"m",  "messages":[{"role":"user","content":"Hi"}]}', 200), (b"[", 400)):
        assert (await client.request("POST", "/messages/count_tokens", raw)).status == status
        assert upstream.requests[-1].raw == raw


async def test_auto_uses_on_demand_compaction(start, proxy, upstream):
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    running, client = await start(policy=AUTO, context_management=edits)
    client.native.betas, client.native.environment = (CONTEXT_BETA,), "The working directory is /srv/app."
    await client.grow(18, STEP)
    client.url = (await proxy(4_000, AUTO)).url
    await client.step(10)

    last = upstream.turns[-1]
    assert last.body["messages"][0]["content"][0]["content"] == SUMMARY and not upstream.refusals
    assert last.headers["anthropic-beta"] == f"{CONTEXT_BETA},{COMPACT_BETA}"
    assert [event.implementation for event in await events(running)][:2] == ["on_demand"] * 2
    assert (await count(client, next_body(client))).status == 200


async def test_auto_asks_only_once_where_there_is_no_such_compaction(start, upstream):
    upstream.messages.compaction = False
    running, client = await start(policy=AUTO)
    await client.grow(18, STEP)
    assert len(upstream.refusals) == 1 and {event.implementation for event in await events(running)} == {"summary"}


async def test_a_block_that_is_refused_later_is_replaced(start, upstream):
    _, client = await start(policy=AUTO)
    await until_compacted(client, upstream)
    upstream.messages.compaction = False
    await client.step(10)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


async def test_a_resumed_session_keeps_its_checkpoint_and_another_user_gets_none(start, upstream):
    _, client = await start(metadata=user_id("s-1"))
    reply = await until_compacted(client, upstream)
    resumed = await client.step(10, metadata=user_id("s-2"))
    assert (conversation_of(resumed), window_of(resumed)) == (conversation_of(reply), window_of(reply))
    assert window_of(await client.step(10, metadata=user_id("s-2", "d-2"))) != window_of(reply)


async def test_a_subagent_with_its_parents_history_is_a_conversation_of_its_own(start, agent):
    running, client = await start(headers=CLAUDE_CODE)
    await client.grow(3, 10)
    child = await agent(client.url, "messages", headers=CLAUDE_CODE | {"x-claude-code-agent-id": "a-7"}, seed=1)
    child.history = list(client.history)
    for _ in range(2):
        await child.step(10)
        await client.step(10)
    parent, forked = await conversations(running)
    assert (parent.label, forked.label, forked.parent) == ("s-1", "s-1 agent a-7", parent.id)
    assert set(map(conversation_of, client.replies)) == {parent.id}


@pytest.mark.parametrize(
    ("text", "headers", "recorded"),
    [
        ("<system-reminder>This is a side question from the user.</system-reminder>", {}, []),
        ("Suggest a title.", {"x-claude-code-request-class": "auxiliary"}, []),
        ("CRITICAL: Respond with TEXT ONLY. Summarise.", {}, ["client_summary"]),
    ],
)
async def test_a_side_request_leaves_the_conversation_as_it_was(start, upstream, text, headers, recorded):
    running, client = await start(window=8_000, headers=CLAUDE_CODE)
    await client.grow(4, STEP)
    first = await client.step(10, headers=NOW)
    await client.finish()
    aside = await client.post_native(next_body(client, items.user(text)), headers)
    later = await client.ask("Now the next task.")

    assert {(conversation_of(each), window_of(each)) for each in (aside, later)} == {
        (conversation_of(first), window_of(first))
    }
    assert [event.implementation for event in await events(running)][1:] == recorded and not upstream.refusals


@pytest.mark.parametrize(
    ("model", "listed", "headers", "limit"),
    [
        ("claude-opus-5-6", None, {}, 1_000_000),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", None, {}, 200_000),
        ("claude-opus-5-6", 300_000, {}, 300_000),
        ("claude-opus-5-6", None, CLAUDE_CODE, 367_000),
        ("claude-sonnet-4-6", None, CLAUDE_CODE, 167_000),
    ],
)
async def test_the_limit_of_a_claude_model(start, upstream, model, listed, headers, limit):
    upstream.windows = {model: listed, "other": None}
    running, client = await start(window=None, model=model, headers=headers)
    reply = (await client.grow(2, 1_500))[-1]
    assert min(turn.limit_tokens for turn in await turns(running, conversation_of(reply))) == limit


async def test_claudes_larger_count_is_expected_before_any_is_reported(start, upstream):
    upstream.token_scale = 1.5
    _, client = await start(window=8_000, model="claude-opus-5-6")
    await client.send(*[item for item in items.history(12, STEP) if item.get("type") != "reasoning"])
    assert checkpoint_in(upstream.turns[-1]) and not upstream.refusals


async def test_a_threads_delta_passes_as_it_is(start, upstream):
    upstream.intercept = lambda call: web.json_response({"id": "msg_1", "content": [], "stop_reason": "end_turn"})
    _, client = await start(policy=policy('pinned_rules = ["Never push."]'))
    history = [item for item in items.history(12, STEP) if item.get("type") != "reasoning"]
    body = without(client.written(client.fields | {"input": history}), "system", "stream")
    raw = json.dumps(body | {"thread": {"type": "continue", "id": "thr_1"}}, indent=1).encode()
    assert (await client.request("POST", "/messages", raw)).status == 200
    assert [call.raw for call in upstream.calls] == [raw]


async def test_an_mcp_servers_token_is_never_stored(start, upstream, tmp_path):
    token = "mcp-9f8e7d6c5b4a39281706"
    servers = [{"type": "url", "name": "docs", "url": "https://docs.example/mcp", "authorization_token": token}]
    running, client = await start(mcp_servers=servers)
    await client.send(items.user(f"Use {token} to log in."))
    await until_compacted(client, upstream)
    await running.flush()
    stored = readable_bytes(tmp_path)
    assert b"to log in" in stored and token.encode() not in stored
    assert all(call.body["mcp_servers"] == servers for call in upstream.calls)
    assert upstream.summaries[0].body["tool_choice"] == {"type": "none"}


async def test_errors_have_anthropics_shape(start, upstream):
    _, client = await start()
    own = await client.step(check=False, headers={"x-foldline-compact": "soon"})
    assert (own.status, own.body["type"], own.error["type"]) == (400, "error", "invalid_request_error")
    upstream.intercept = lambda call: error_answer(529, "Overloaded")
    relayed = await client.step(check=False)
    assert (relayed.status, relayed.error) == (529, {"type": "overloaded_error", "message": "Overloaded"})
