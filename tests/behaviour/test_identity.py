"""Content decides which conversation a request belongs to, which checkpoint it may use, and whose tokens it spends."""

import asyncio
import copy
import re

import pytest

from tests.behaviour.helpers import (
    STEP,
    checkpoint_in,
    conversation_of,
    conversations,
    events,
    meanings,
    turns,
    until_compacted,
    window_of,
)
from tests.support import items
from tests.support.agent import TASK
from tests.support.disk import readable_bytes
from tests.support.upstream import SUMMARY, error_answer


@pytest.fixture
def branch(agent):
    """Another client, with a copy of the history so far."""

    async def make(client, **options):
        other = await agent(client.url, client.transport, seed="branch", **options)
        other.history, other.previous = copy.deepcopy(client.history), client.previous
        return other

    return make


@pytest.mark.parametrize("transport", ["history", "chain"])
@pytest.mark.parametrize("restarted", [False, True])
async def test_a_fork_shares_the_checkpoint_and_records_its_parent(start, upstream, branch, transport, restarted):
    running, client = await start(transport)
    shared = await until_compacted(client, upstream)
    fork = await branch(client)
    await client.grow(2, 50)
    if restarted:
        await running.flush()
        running, _ = await start()
        fork.url = client.url = running.url
    for _ in range(2):
        await fork.step(50)
        await client.step(50)

    parent, child = await conversations(running)
    assert set(map(conversation_of, client.replies)) == {parent.id}
    assert set(map(conversation_of, fork.replies)) == {child.id}
    assert (child.parent, child.root) == (parent.id, parent.id)
    assert set(map(window_of, fork.replies)) == {window_of(shared)}
    assert len(upstream.summaries) == 1


async def test_concurrent_branches_of_a_compacted_chat_share_a_lineage(start, upstream, branch):
    both_asked = asyncio.Barrier(2)

    async def together(call):
        await both_asked.wait()
        return f"You said: {items.text_of(call.items[-1:])}"

    upstream.script = lambda call: f"Answer {len(upstream.turns)}."
    running, client = await start("chain", tools=[])
    while not upstream.summaries:
        made = await client.ask(items.filler(STEP, len(client.history)))
    upstream.script = together
    replies = await asyncio.gather((await branch(client, tools=[])).ask("About cats."), client.ask("About dogs."))

    parent, child = await conversations(running)
    assert set(map(conversation_of, replies)) == {parent.id, child.id}
    assert set(map(window_of, replies)) == {window_of(made)}
    assert (child.parent, child.root) == (parent.id, parent.id)


async def test_a_summary_of_a_common_opening_stays_with_the_instructions_it_was_made_under(start, upstream, agent):
    upstream.summarise = lambda call: f"About {re.search('customer [AB]', call.text)[0]}."
    running, _ = await start(window=8_000)
    for name in "AB":
        client = await agent(running.url, seed=name)
        await client.send(items.developer(f"You serve customer {name}."), items.user(items.filler(4_500, "manual")))
        await client.step(2_600)
        assert re.findall("About customer [AB]", upstream.turns[-1].text) == [f"About customer {name}"]


async def test_a_fork_never_sees_what_its_sibling_did(start, upstream, branch):
    upstream.summarise = lambda call: f"{SUMMARY} {'Saw the sibling.' * ('sibling' in call.text)}"
    _, client = await start()
    await client.grow(6, STEP)
    fork = await branch(client)
    await client.ask("The sibling's secret.")
    await until_compacted(client, upstream)
    asked = len(upstream.calls)
    await fork.grow(4, STEP)
    assert checkpoint_in(upstream.turns[-1])
    assert not any("sibling" in call.text for call in upstream.calls[asked:])


async def test_subagents_with_one_opening_and_one_session_are_told_apart(start, agent):
    running, _ = await start()
    same = {"headers": {"session-id": "s", "thread-id": "t"}, "prompt_cache_key": "s"}
    subagents = [await agent(running.url, seed=number, **same) for number in range(3)]
    await asyncio.gather(*(subagent.grow(10, STEP) for subagent in subagents))

    found = await conversations(running)
    assert sorted(tuple(set(map(conversation_of, each.replies))) for each in subagents) == sorted(
        (each.id,) for each in found
    )
    assert [(each.parent, each.label, each.turns, each.compactions) for each in found] == [("", "t", 10, 1)] * 3


async def test_chats_that_open_with_the_same_exchange_are_not_forks(start, agent):
    running, first = await start(tools=[])
    second = await agent(running.url, tools=[])
    for said in (("Hello.", "Hello."), ("About cats.", "About dogs."), ("More.", "More.")):
        await first.ask(said[0])
        await second.ask(said[1])
    assert conversation_of(first.replies[-1]) != conversation_of(second.replies[-1])
    assert all(conversation_of(chat.replies[1]) == conversation_of(chat.replies[2]) for chat in (first, second))
    assert not any(each.parent for each in await conversations(running))


async def test_a_label_in_a_header_neither_joins_nor_splits(start, agent, upstream):
    running, client = await start()
    made = await until_compacted(client, upstream)
    renamed = await client.step(20, headers={"x-foldline-conversation": "another"})
    stranger = await (await agent(running.url)).step(headers={"x-foldline-conversation": conversation_of(made)})
    assert (conversation_of(renamed), window_of(renamed)) == (conversation_of(made), window_of(made))
    assert (conversation_of(stranger) != conversation_of(made), window_of(stranger)) == (True, "0")


@pytest.mark.parametrize("first_fails", [False, True])
async def test_a_retry_reuses_the_checkpoint_in_the_same_conversation(start, upstream, first_fails):
    running, client = await start()
    await client.grow(3, STEP)
    before = list(client.history)
    if first_fails:
        upstream.intercept = lambda call: error_answer(503) if call.purpose == "turn" else None
    assert (await client.step(2_400, check=False)).ok != first_fails
    upstream.intercept, client.history = None, before
    await client.step(2_400)
    await client.step(20)

    assert upstream.turns[-2].raw == upstream.turns[-3].raw
    assert len(upstream.summaries) == len(await events(running)) == len(await conversations(running)) == 1


async def test_undo_returns_to_the_checkpoint_of_that_time(start, upstream):
    _, client = await start()
    await client.grow(3, STEP)
    uncompacted = list(client.history)
    first = await until_compacted(client, upstream)
    compacted = list(client.history)
    await client.ask("A regretted instruction.")
    await until_compacted(client, upstream)

    for history, window in ((compacted, window_of(first)), (uncompacted, "0")):
        client.history = history
        assert window_of(await client.step(20)) == window
        assert "regretted" not in upstream.turns[-1].text
    assert len(upstream.summaries) == 2


def without(*names):
    return lambda item: {name: value for name, value in item.items() if name not in names}


ECHOES = {
    "key_order": lambda item: dict(reversed(item.items())),
    "no_status": without("status"),
    "no_reasoning_or_ids": lambda item: None if item["type"] == "reasoning" else without("id")(item),
    "strings": lambda item: {"role": "user", "content": items.text_of(item)} if item.get("role") == "user" else item,
    "parts": lambda item: item | {"output": items.user(item["output"])["content"]} if "output" in item else item,
    "codex": lambda item: {"content": None, **item, "internal_chat_message_metadata_passthrough": {"turn_id": "t"}},
}


@pytest.mark.parametrize("echo", ECHOES)
async def test_how_a_client_echoes_items_does_not_matter(start, upstream, echo):
    _, client = await start()
    made = await until_compacted(client, upstream)
    client.history = [*filter(None, map(ECHOES[echo], client.history))]
    reply = await client.step(20)
    assert (conversation_of(reply), window_of(reply)) == (conversation_of(made), window_of(made))


async def test_a_clock_in_the_system_prompt_is_fresh_and_costs_no_summary(start, upstream):
    running, client = await start()
    await client.send(items.user("It is 0.", "system"), items.developer("Be brief."), items.user(TASK))
    for minute in range(1, 11):
        client.history[0] = items.user(f"It is {minute**3}.", "system")
        await client.step(STEP, instructions=f"Step {minute}.")
        assert upstream.turns[-1].items[:3] == client.history[:3]
        assert upstream.turns[-1].text.count("It is ") == 1
    assert len(upstream.summaries) == len(await conversations(running)) == 1


@pytest.mark.parametrize(
    "other",
    [
        {"headers": {"openai-organization": "org-2"}},
        {"headers": {"openai-project": "proj-2"}},
        {"user": "bob"},
        {"safety_identifier": "bob"},
    ],
    ids=["organisation", "project", "user", "safety_identifier"],
)
async def test_tenants_never_share_a_checkpoint(start, upstream, branch, other):
    upstream.summarise = lambda call: f"Summary number {len(upstream.summaries)}."
    _, client = await start()
    made = await until_compacted(client, upstream)
    reply = await (await branch(client, **other)).step(20)
    assert window_of(reply) not in ("0", window_of(made))
    assert "Summary number 2." in checkpoint_in(upstream.turns[-1])
    assert "Summary number 1." not in upstream.summaries[-1].text
    again = await client.step(20)
    assert (conversation_of(again), window_of(again)) == (conversation_of(made), window_of(made))


async def test_nothing_is_kept_for_a_refused_credential_and_no_credential_at_all(start, upstream, agent, tmp_path):
    upstream.bad_keys.add("sk-refused")
    running, client = await start(key="sk-accepted")
    refused = await agent(running.url, key="sk-refused", store=True)
    assert (await refused.send(items.user("Refused words."), *items.history(12, STEP), check=False)).status == 401
    assert await conversations(running) == []
    await client.ask("Accepted words.")

    def on_disk():
        return readable_bytes(tmp_path)

    await running.flush()
    assert b"Accepted words." not in on_disk(), "with store: false, no content before the first checkpoint"
    await until_compacted(client, upstream)
    assert [text for text in (b"Accepted words.", b"Refused words.", b"sk-accepted") if text in on_disk()] == [
        b"Accepted words."
    ]


def mask_old_outputs(history, step):
    for item in [item for item in history if "output" in item][:-9]:
        item["output"] = "[old output removed]"


def rewrite_the_task(history, step):
    history[0] = items.user(f"{TASK} You have taken {step} steps.")


def slide(history, step):
    del history[1:4]


@pytest.mark.parametrize("edit", [mask_old_outputs, rewrite_the_task, slide])
@pytest.mark.parametrize("policy", ["default", "codex"])
async def test_a_client_that_edits_old_history_does_not_buy_a_summary_each_step(start, upstream, edit, policy):
    _, client = await start(policy=policy)
    await client.send(*items.history(10, STEP))
    opening = len(upstream.summaries)
    for step in range(12):
        edit(client.history, step)
        await client.step(STEP)
    assert len(upstream.summaries) - opening <= 3
    assert not upstream.refusals


async def test_a_passing_note_at_the_end_of_each_request_keeps_the_conversation(start, upstream):
    running, client = await start()
    await client.step()
    for step in range(12):
        note = items.user(f"<system-reminder>Step {step}.</system-reminder>")
        await client.send(items.function_output(client.open_calls[0], items.filler(STEP, step)), note)
        assert upstream.turns[-1].items[-1] == note
        client.history.remove(note)
    assert len(await conversations(running)) == 1
    assert len(upstream.summaries) <= 2


async def test_usage_is_attributed_to_turn_conversation_and_root(start, upstream, branch):
    running, client = await start()
    await until_compacted(client, upstream)
    fork = await branch(client)
    await client.step(50)
    own = list(upstream.calls)
    await fork.grow(2, 50)

    def billed(calls, kind):
        return sum(call.response["usage"][f"{kind}_tokens"] for call in calls)

    parent, child = await conversations(running)
    recorded = await turns(running, parent.id)
    assert [(turn.purpose, turn.input_tokens, turn.cached_tokens) for turn in recorded] == [
        (call.purpose, call.tokens, call.cached) for call in own
    ]
    assert parent.own_tokens == billed(upstream.summaries, "input") + billed(upstream.summaries, "output")
    forked = upstream.calls[len(own) :]
    assert (child.input_tokens, child.output_tokens) == (billed(forked, "input"), billed(forked, "output"))
    assert running.store.lineage_spent(parent.id).tokens == billed(upstream.calls, "input") + billed(
        upstream.calls, "output"
    )
    uncompacted = items.input_tokens(client.fields | {"input": client.history[:-2]})
    assert recorded[-1].raw_tokens == pytest.approx(uncompacted, rel=0.03)


async def test_a_hosted_tools_usage_is_not_taken_for_the_size_of_the_context(start, upstream):
    def search(call):
        call.tokens = 115_886
        return [{"type": "web_search_call", "id": items.new_id("ws"), "status": "completed"}, items.assistant("Found.")]

    _, client = await start()
    await client.grow(4, STEP)
    upstream.queue(search)
    await client.step(20)
    last = await client.ask("Thanks.")
    assert meanings(upstream.turns[-1].items + last.output) == meanings(client.history)
