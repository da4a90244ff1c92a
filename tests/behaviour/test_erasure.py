"""What is erased stays erased, and the agent that is still at work goes on."""

import asyncio

import pytest

from foldline.simulator.server import json_answer
from tests.behaviour.helpers import (
    IN_ORDER,
    STEP,
    checkpoint_in,
    conversation_of,
    conversations,
    until_compacted,
)
from tests.behaviour.operating import Operator
from tests.support import items
from tests.support.proxies import eventually
from tests.support.upstream import error_answer

SAID, OUTPUT, SUMMARISED, LABEL = PRIVATE = ("PRIVATE-SAID", "PRIVATE-OUTPUT", "PRIVATE-SUMMARY", "PRIVATE-LABEL")


@pytest.fixture
def operator(tmp_path):
    return Operator(tmp_path)


@pytest.fixture
def private(start, upstream):
    """As `start`, and two steps into a conversation that is marked in each kind of text."""

    async def begin(transport, **options):
        upstream.summarise = lambda call: f"The work on {SUMMARISED} goes on."
        running, client = await start(transport, headers={"x-foldline-conversation": LABEL}, **options)
        await client.ask(f"Look into {SAID}.")
        await client.step(output=f"ValueError: {OUTPUT}")
        await running.flush()
        return running, client

    return begin


def billed(calls):
    return sum(call.response["usage"]["input_tokens"] for call in calls)


async def left_after_scrub(running, operator, *texts):
    await running.flush()
    assert (await operator.run("verify", "--scrub"))["ok"]
    return operator.finds(*texts)


@pytest.mark.parametrize(
    ("transport", "how"),
    [
        *((transport, "label") for transport in ("websocket", "bridged", "chain", "conversation")),
        ("websocket", "account"),
        ("chain", "restarted"),
        ("conversation", "restarted"),
    ],
)
async def test_deltas_go_on_after_forget_and_write_nothing_back(private, start, upstream, operator, transport, how):
    running, client = await private(transport)
    await until_compacted(client, upstream)
    [conversation] = await conversations(running)
    assert operator.finds(*PRIVATE) == list(PRIVATE)
    await operator.run("forget", *(["--account", conversation.account] if how == "account" else [LABEL]), "--yes")
    assert operator.finds(*PRIVATE) == []
    if how == "restarted":
        running, _ = await start()
        client.url = running.url

    await client.grow(12, STEP)
    await running.flush()
    assert SAID in upstream.turns[-1].text and checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals
    assert operator.finds(*PRIVATE) == []
    assert (await operator.usage())["input_tokens"] == billed(upstream.turns)
    assert (await operator.run("verify"))["ok"]


@pytest.mark.parametrize(("transport", "background"), [("history", True), ("history", False), ("chain", False)])
async def test_a_summary_under_way_brings_nothing_back(private, upstream, operator, transport, background):
    async def slow_summary(call):
        await forgotten.wait()
        return f"The work on {SUMMARISED} goes on."

    async def work():
        while not upstream.summaries:
            await client.step(300)

    running, client = await private(transport, window=8_000, policy="default" if background else IN_ORDER)
    forgotten, upstream.summarise = asyncio.Event(), slow_summary
    working = asyncio.create_task(work())
    await eventually(lambda: upstream.summaries)
    await operator.run("forget", LABEL, "--yes")
    forgotten.set()
    await working
    await asyncio.sleep(0.3)  # nothing tells a client when a background summary has been dealt with
    await running.flush()
    assert operator.finds(*PRIVATE) == []
    assert await operator.run("list") == []


@pytest.mark.parametrize("transport", ["history", "chain", "websocket"])
async def test_a_request_under_way_brings_nothing_back(private, upstream, operator, transport):
    async def slow_answer(call):
        await forgotten.wait()
        return f"It was about {SAID}."

    running, client = await private(transport)
    forgotten, asked = asyncio.Event(), len(upstream.turns)
    upstream.queue(slow_answer)
    step = asyncio.create_task(client.step(output=OUTPUT))
    await eventually(lambda: upstream.turns[asked:])
    await operator.run("forget", LABEL, "--yes")
    forgotten.set()
    assert SAID in (await step).text
    await running.flush()
    assert operator.finds(*PRIVATE) == []
    assert await operator.run("list") == []
    assert (await operator.usage())["input_tokens"] == billed(upstream.turns)


async def chat_and_edit(start, upstream, transport, exchanges, *, restarted=False):
    """A chat without tools, whose last message is then replaced. Gives the proxy and the two last replies."""
    upstream.script = lambda call: items.filler(150, len(upstream.calls))
    running, client = await start(transport, tools=[])
    for number in range(exchanges):
        before = list(client.history), client.previous
        original = await client.ask(f"{SAID} {items.filler(300, number)}")
    if restarted:
        await running.flush()
        running, _ = await start()
        client.url = running.url
    client.history, client.previous = before
    return running, client, original, await client.ask("Let me put that another way.")


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("exchanges", [4, 11], ids=["short", "compacted"])
@pytest.mark.parametrize("transport", ["history", "chain"])
async def test_an_edited_last_message_makes_a_fork(start, upstream, transport, exchanges, restarted):
    running, _, original, edited = await chat_and_edit(start, upstream, transport, exchanges, restarted=restarted)
    assert [(each.id, each.parent) for each in await conversations(running)] == [
        (conversation_of(original), ""),
        (conversation_of(edited), conversation_of(original)),
    ]


async def test_forgetting_a_chat_erases_its_edited_version_too(start, upstream, operator):
    running, client, original, _ = await chat_and_edit(start, upstream, "history", 4)
    while not upstream.summaries:
        await client.ask(items.filler(STEP, len(client.history)))
    await running.flush()
    assert operator.finds(SAID)
    await operator.run("forget", conversation_of(original), "--yes")
    assert operator.finds(SAID) == []


@pytest.mark.parametrize("shared", ["examples", "greeting"])
@pytest.mark.parametrize("transport", ["history", "chain"])
async def test_chats_that_only_open_alike_stay_unrelated(start, upstream, agent, transport, shared):
    examples = [
        {"role": role, "content": items.filler(150, f"{role}/{number}")}
        for number in range(4)
        for role in ("user", "assistant")
    ]
    running, _ = await start()
    for topic in ("cats", "dogs", "hens"):
        client = await agent(running.url, transport, tools=[])
        if shared == "examples":
            client.history = list(examples)
        else:
            await client.ask("Hello.")
        await client.ask(f"About {topic}.")
        await client.ask("More.")
    found = await conversations(running)
    assert len({each.root for each in found}) == len(found) >= 3


async def test_forgetting_an_account_keeps_its_usage_unless_asked(private, operator):
    running, client = await private("chain", policy="[defaults]\nquota.account = 1000")
    await client.step(1_000)
    [conversation], before = await conversations(running), await operator.usage()
    await operator.run("forget", "--account", conversation.account, "--yes")
    assert operator.finds(*PRIVATE) == []
    assert await operator.usage() == before
    client.history, client.previous = [], None
    assert (await client.step(check=False)).status == 429

    await operator.run("forget", "--account", conversation.account, "--usage", "--yes")
    assert (await operator.run("usage"))["rows"] == []
    assert (await client.step(check=False)).status == 200


async def delete(client, *replies):
    for reply in replies:
        assert (await client.request("DELETE", f"/responses/{reply.response['id']}")).status == 200


@pytest.mark.parametrize("transport", ["chain", "websocket"])
async def test_a_deleted_response_is_erased(start, upstream, agent, operator, transport):
    running, client = await start(transport, store=True)
    await (await agent(running.url, "chain")).ask("BYSTANDER")
    upstream.queue(OUTPUT)
    reply = await client.ask(SAID)
    *_, conversation = await conversations(running)
    assert SAID in await operator.export(conversation.id)
    await delete(client, reply)
    await running.flush()
    assert SAID not in await operator.export(conversation.id)
    assert await left_after_scrub(running, operator, SAID, OUTPUT, "BYSTANDER") == ["BYSTANDER"]


@pytest.mark.parametrize("order", [list, reversed], ids=["oldest_first", "newest_first"])
async def test_deleting_every_response_of_a_chain_erases_its_checkpoints_too(private, upstream, operator, order):
    running, client = await private("chain")
    await until_compacted(client, upstream)
    await client.step(20)
    await delete(client, *order(client.replies))
    assert await left_after_scrub(running, operator, SAID, OUTPUT, SUMMARISED) == []


async def test_a_deleted_response_is_kept_only_while_another_builds_on_it(private, start, upstream, operator):
    running, client = await private("chain")
    await client.step(20)
    await delete(client, *client.replies[:2])
    await running.flush()
    running, _ = await start()
    client.url = running.url
    await until_compacted(client, upstream)
    assert SAID in upstream.turns[-1].text and OUTPUT in upstream.summaries[0].text
    await delete(client, *client.replies[2:])
    assert await left_after_scrub(running, operator, SAID, OUTPUT, SUMMARISED) == []


async def test_deleting_the_latest_response_erases_only_what_it_added(private, upstream, operator):
    running, client = await private("chain")
    before = list(client.history), client.previous
    await delete(client, await client.step(output="REGRETTED"))
    assert await left_after_scrub(running, operator, SAID, OUTPUT, "REGRETTED") == [SAID, OUTPUT]
    client.history, client.previous = before
    await until_compacted(client, upstream)
    assert SAID in upstream.turns[-1].text


@pytest.mark.parametrize("why", ["another account", "upstream fault"])
async def test_a_delete_that_the_upstream_refuses_erases_nothing(start, upstream, operator, why):
    running, client = await start("chain")
    await client.ask(SAID)
    if why == "another account":
        client.key = "sk-other"
    else:
        upstream.intercept = lambda call: error_answer(500)
    assert (await client.request("DELETE", f"/responses/{client.previous}")).status in (404, 500)
    assert await left_after_scrub(running, operator, SAID) == [SAID]


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_deleted_conversation_is_erased(private, start, upstream, operator, restarted):
    running, client = await private("conversation")
    await until_compacted(client, upstream)
    assert await left_after_scrub(running, operator, *PRIVATE) == list(PRIVATE)
    if restarted:
        running, _ = await start()
        client.url = running.url
    deleted = {"id": client.conversation, "object": "conversation.deleted", "deleted": True}
    upstream.intercept = lambda call: json_answer(deleted) if call.request.method == "DELETE" else None
    assert (await client.request("DELETE", f"/conversations/{client.conversation}")).body == deleted
    assert await left_after_scrub(running, operator, SAID, OUTPUT, SUMMARISED) == []


async def test_an_item_deleted_from_a_conversation_is_erased(start, upstream, operator):
    upstream.summarise = lambda call: f"The work goes on. {SUMMARISED * (SAID in call.text)}"
    running, client = await start("conversation")
    await client.step()
    await client.ask(SAID)
    await until_compacted(client, upstream)
    assert await left_after_scrub(running, operator, SAID, SUMMARISED) == [SAID, SUMMARISED]
    held = upstream.account(client.key).conversations[client.conversation]
    [doomed] = [item["id"] for item in held if items.text_of(item) == SAID]
    assert (await client.request("DELETE", f"/conversations/{client.conversation}/items/{doomed}")).status == 200
    assert await left_after_scrub(running, operator, SAID, SUMMARISED) == []

    await client.grow(8, STEP)
    assert checkpoint_in(upstream.turns[-1]) and "PRIVATE" not in upstream.turns[-1].text
    assert await left_after_scrub(running, operator, SAID, SUMMARISED) == []
