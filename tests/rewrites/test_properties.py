"""Whatever the history, each rewrite is valid, fits, keeps the unanswered input, and then only grows."""

import os
from itertools import takewhile

import pytest

from foldline.simulator.rules import OverflowRefusal, written_by_model
from tests.behaviour.helpers import meanings, refusals_but_of_thinking
from tests.rewrites.histories import Histories
from tests.support import items

SEEDS = range(int(os.environ.get("FOLDLINE_TEST_SEEDS", "10")))
POLICIES = ("default", "economy", "codex", '[defaults]\nproducer = "auto"', '[defaults]\nproducer = "reset"')


def unanswered(history):
    since_model = takewhile(
        lambda item: not written_by_model(item) and item.get("type") != "item_reference", history[::-1]
    )
    return [item for item in since_model if item.get("role") == "user"][::-1]


def tool_definitions(history):
    defining = ("additional_tools", "tool_search_output", "mcp_list_tools")
    return {tool["name"] for item in history if item.get("type") in defining for tool in item["tools"]}


@pytest.mark.parametrize("seed", SEEDS)
async def test_every_rewrite_is_valid_fits_and_keeps_unanswered_input(seed, upstream, proxy, agent):
    window = (4_000, 9_000)[seed % 2]
    made = Histories(seed, window)
    client = await agent((await proxy(window, POLICIES[seed % len(POLICIES)])).url)
    upstream.script = lambda call: "Fine."
    history, last_window, last_sent = made.opening(), "0", []

    for _ in range(22):
        # Sometimes many steps arrive at once, as from a client that resumes.
        for _ in range(made.dice.choice([1, 1, 1, 1, 9])):
            history += made.step()
        upstream.learn(history)
        upstream.account("sk-test").items |= made.stored
        reply = await client.request("POST", "/responses", client.fields | {"input": history})

        assert reply.ok, reply.error
        assert [call.refusal.error for call in upstream.refusals if "context" not in str(call.refusal.code)] == []
        turn = upstream.turns[-1]
        sent, waiting = turn.body["input"], unanswered(history)
        assert turn.tokens <= window
        assert [item for item in sent if item.get("role") == "user"][-len(waiting) :] == waiting or not waiting
        assert tool_definitions(sent) == tool_definitions(history)
        if reply.headers["x-foldline-window"] == last_window:
            assert sent[: len(last_sent)] == last_sent
        last_window, last_sent = reply.headers["x-foldline-window"], sent

    assert last_window != "0"
    assert items.input_tokens(client.fields | {"input": history}) > window


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
@pytest.mark.parametrize("transport", ["chat", "chat_strict", "messages"])
async def test_so_is_every_rewrite_in_the_other_formats(transport, seed, upstream, proxy, agent):
    window = (4_000, 9_000)[seed % 2]
    made = Histories(seed, window, portable=True)
    client = await agent((await proxy(window, POLICIES[seed % len(POLICIES)])).url, transport)
    upstream.script, upstream.chat.strict_roles = lambda call: "Fine.", transport == "chat_strict"
    history, last_window, last_sent = made.opening(), "0", []

    for _ in range(22):
        for _ in range(made.dice.choice([1, 1, 1, 1, 9])):
            history += made.step()
        reply = await client.post(client.fields | {"input": history})

        assert reply.ok, reply.error
        # The made-up thinking was never written under a checkpoint, so its signatures may be refused.
        assert all(isinstance(call.refusal, OverflowRefusal) for call in refusals_but_of_thinking(upstream))
        turn = upstream.turns[-1]
        assert turn.tokens <= window
        assert all(items.text_of(item) in turn.text for item in unanswered(history))
        sent = [each for each in meanings(turn.items) if each[0] != "reasoning"]
        if reply.headers["x-foldline-window"] == last_window:
            assert sent[: len(last_sent)] == last_sent
        last_window, last_sent = reply.headers["x-foldline-window"], sent

    assert last_window != "0"
