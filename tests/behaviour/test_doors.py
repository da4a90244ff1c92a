"""The same promises, by every way in."""

from itertools import pairwise

import pytest

from tests.behaviour.doors import DOORS, format_of
from tests.behaviour.helpers import (
    STEP,
    WINDOW,
    check_one_response,
    checkpoint_in,
    conversations,
    events,
    extends,
    meanings,
    until_compacted,
)
from tests.support import dialects, items
from tests.support.agent import TASK
from tests.support.chat.client import BETWEEN
from tests.support.upstream import SUMMARY


async def test_below_the_limit_the_model_is_given_the_whole_history(door, upstream):
    client = await door.open()
    last = (await client.grow(4, STEP))[-1]
    assert meanings(upstream.turns[-1].items + last.output) == meanings(client.history)
    assert len(upstream.calls) == 4
    assert await events(door.proxy) == []


async def test_an_agent_works_past_the_window_and_its_rules_survive(door, upstream):
    client = await door.open(policy="default")
    rules = [TASK, "Never push to main.", "返事は日本語で書いてください。"]
    await client.grow(8, STEP)
    for rule in rules[1:]:
        await client.ask(rule)
        await client.grow(10, STEP)
    assert (await client.finish()).text == "Done."

    assert not upstream.refusals
    for reply in client.replies:
        check_one_response(reply)
    last = upstream.turns[-1]
    assert [text for text in map(items.text_of, last.items) if text in rules] == rules
    assert SUMMARY in checkpoint_in(last)
    [conversation] = await conversations(door.proxy)
    assert conversation.turns == len(client.replies)
    assert conversation.compactions >= 3


async def test_between_checkpoints_requests_only_grow_at_the_end(door, upstream):
    client = await door.open()
    await client.grow(18, STEP)
    rewrites = [later for earlier, later in pairwise(upstream.turns) if not extends(later, earlier)]
    assert len(rewrites) == len(await events(door.proxy)) == len(upstream.summaries) >= 2
    assert all(turn.tokens <= 0.5 * WINDOW for turn in rewrites)
    assert all(turn.tokens <= 0.86 * WINDOW for turn in upstream.turns)
    assert len({str(turn.body["tools"]) for turn in upstream.turns if checkpoint_in(turn)}) == 1


@pytest.mark.parametrize(
    ("door", "form"),
    [
        (door, form)
        for door in DOORS
        for form in (dialects.OVERFLOW_FORMS if format_of(door) == "responses" else ("http", "stream", "vllm"))
    ],
    indirect=["door"],
)
async def test_an_overflow_is_healed_unseen(door, upstream, form):
    upstream.window, upstream.overflow, upstream.messages.tells_window = WINDOW, form, False
    client = await door.open(window=None)
    await client.grow(3, 1_200)
    await until_compacted(client, upstream, 1_200)
    refused = len(upstream.refusals)
    await client.grow(6, STEP)

    for reply in client.replies:
        check_one_response(reply)
    assert refused == len(upstream.refusals) == 1, "the limit is learned"
    assert (await events(door.proxy))[0].reason == "overflow"
    assert TASK in upstream.turns[-1].text


@pytest.mark.parametrize("form", ["http", "stream"])
async def test_input_that_cannot_fit_gets_the_overflow_error_and_costs_no_memory(door, upstream, form):
    upstream.overflow = form
    client = await door.open()
    await client.grow(3, STEP)
    paste = items.filler(WINDOW + 500, "paste")
    reply = await client.ask(paste, check=False)

    if door.format == "messages":
        assert reply.error["message"].startswith("prompt is too long")
    else:
        assert reply.error["code"] == "context_length_exceeded"
    assert all(paste in call.text for call in upstream.refusals)
    assert not upstream.summaries
    last = await client.ask("Never mind.")
    given = [item for item in upstream.turns[-1].items if items.text_of(item) != BETWEEN]
    assert meanings(given + last.output) == meanings(client.history)


async def test_a_restarted_proxy_goes_on_from_the_checkpoint(door, upstream):
    client = await door.open()
    await until_compacted(client, upstream)
    before = upstream.turns[-1]
    await door.proxy.flush()
    await door.restart()
    await client.step(50)

    assert extends(upstream.turns[-1], before)
    assert len(upstream.summaries) == 1
    await until_compacted(client, upstream)
    assert TASK in upstream.turns[-1].text
    assert not upstream.refusals
    assert len(await conversations(door.proxy)) == 1


async def test_an_upstream_that_leaves_the_final_output_empty_is_compacted_too(door, upstream):
    upstream.final_output = door.name == "history_plain"
    client = await door.open()
    await client.grow(12, STEP)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals
