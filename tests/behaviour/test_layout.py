"""What a replacement holds and in which order, and that it fits whatever arrives."""

import re

import pytest

from foldline.context.history import History
from tests.behaviour.helpers import (
    IN_ORDER,
    STEP,
    WINDOW,
    checkpoint_in,
    events,
    extends,
    is_checkpoint,
    of_type,
    policy,
    until_compacted,
)
from tests.support import items
from tests.support.agent import TASK
from tests.support.upstream import SUMMARY

SYSTEM = items.developer("You work in a sandbox.")
PROJECT = items.user("# AGENTS.md instructions for /repo\n\nUse tabs.")
FIRST, SECOND, THIRD = map(items.user, ("Fix the parser.", "Now the printer.", "And the docs."))


def environment(folder):
    return items.user(f"<environment_context><cwd>{folder}</cwd></environment_context>")


def work(steps, seed=0, tokens=STEP):
    return items.history(steps, tokens, seed)[1:]


def outline(call):
    """The messages as they are, and a word for the checkpoint and for each run of steps."""
    folded = next(at for at, item in enumerate(call.items) if is_checkpoint(item))
    named = [
        item if at < folded or item.get("role") not in (None, "assistant") else "steps"
        for at, item in enumerate(call.items)
    ]
    named = ["answer" if each != "steps" and each.get("role") == "assistant" else each for each in named]
    named[folded] = "checkpoint"
    return [each for at, each in enumerate(named) if each != "steps" or named[at - 1] != "steps"]


def two_turns():
    opening = [SYSTEM, PROJECT, environment("/old"), FIRST, *work(4), items.assistant("Fixed.")]
    return [*opening, environment("/new"), SECOND, *work(5, 1)]


@pytest.mark.parametrize(("chosen", "answers", "recent"), [("default", ["answer"], ["steps"]), ("codex", [], [])])
async def test_mid_turn_injected_context_precedes_the_last_real_user_message(start, upstream, chosen, answers, recent):
    running, client = await start(policy=chosen)
    await client.send(*two_turns())
    assert outline(upstream.turns[-1]) == [
        SYSTEM,
        FIRST,
        *answers,
        PROJECT,
        environment("/new"),
        SECOND,
        "checkpoint",
        *recent,
    ]
    assert (await events(running))[0].phase == "mid_turn"


@pytest.mark.parametrize(("chosen", "answers", "recent"), [("default", ["answer"], ["steps"]), ("codex", [], [])])
async def test_before_a_turn_injected_context_follows_the_summary(start, upstream, chosen, answers, recent):
    running, client = await start(policy=chosen)
    await client.send(*two_turns(), items.assistant("Printed."), THIRD)
    expected = [SYSTEM, FIRST, *answers, SECOND, "checkpoint", *recent, PROJECT, environment("/new"), THIRD]
    assert outline(upstream.turns[-1]) == expected
    assert (await events(running))[0].phase == "pre_turn"
    await client.step(20)
    assert extends(upstream.turns[-1], upstream.turns[-2])


async def test_with_no_user_message_injected_context_precedes_the_summary(start, upstream):
    _, client = await start()
    await client.send(PROJECT, *work(10))
    assert outline(upstream.turns[-1]) == [PROJECT, "checkpoint", "steps"]


async def test_the_codex_preset_ends_in_the_summary_alone(start, upstream):
    _, client = await start(policy="codex")
    await until_compacted(client, upstream)
    [summary], last = upstream.summaries, upstream.turns[-1]
    assert summary.items[:-1] == client.history[:-2]
    assert outline(last) == [client.history[0], "checkpoint"]
    assert SUMMARY in last.text
    assert "src/part_" not in last.text
    assert last.tool_names == ["shell"]


async def test_context_and_developer_messages_last_through_many_compactions(start, upstream):
    _, client = await start(policy=policy('injected = ["## Workspace"]'))
    order, tools = items.developer("From now on, answer in French."), {"type": "additional_tools", "role": "developer"}
    tools["tools"] = [items.function_tool("deploy", "Deploy it.", "target")]
    mixed = FIRST | {"content": PROJECT["content"] + FIRST["content"]}
    old, new = items.user("## Workspace\nold"), items.user("## Workspace\nnew")
    await client.send(old, mixed, *work(1), order, tools, *work(1, 1), new, *work(1, 2))
    for _ in range(3):
        await until_compacted(client, upstream)

    last = upstream.turns[-1]
    assert [last.items.count(item) for item in (order, tools, PROJECT, FIRST, new, old)] == [1, 1, 1, 1, 1, 0]
    assert len([item for item in last.items if is_checkpoint(item)]) == 1


@pytest.mark.parametrize(
    "context",
    [
        "<environment_context>{}</environment_context>",
        "# AGENTS.md instructions for /repo\n\n<INSTRUCTIONS>{}</INSTRUCTIONS>",
        "<system-reminder>Be brief.</system-reminder>\n<environment_context>{}</environment_context>",
    ],
    ids=["environment", "project", "two_blocks"],
)
async def test_the_users_words_after_injected_context_outlast_that_context(start, upstream, context):
    _, client = await start()
    await client.ask(f"{context.format('/old')}\nNever push to main.")
    await client.grow(2, STEP)
    await client.ask(f"{context.format('/new')}\nNow fix the docs.")
    for _ in range(2):
        await until_compacted(client, upstream)
        parts = "Never push to main.", "Now fix the docs.", "/new", "/old"
        assert [upstream.turns[-1].text.count(part) for part in parts] == [1, 1, 1, 0]


async def test_leading_developer_messages_are_not_copied_once_for_each(start, upstream, monkeypatch):
    copied = []

    def noting(history, name, value):
        copied.append(len(value) if isinstance(value, list) else 0)
        object.__setattr__(history, name, value)

    monkeypatch.setattr(History, "__setattr__", noting)
    leading = [items.developer(f"Rule {number}.") for number in range(500)]
    _, client = await start(window=64_000)
    await client.send(*leading, FIRST)
    assert upstream.turns[-1].items == [*leading, FIRST]
    assert len(leading) <= sum(copied) <= 10 * len(leading)


async def test_long_pastes_and_boilerplate_give_way_to_short_rules(start, upstream):
    _, client = await start()
    rules = [items.user(f"Rule {number}: never touch table_{number}.") for number in range(8)]
    history = [items.user(f"# AGENTS.md instructions for /repo\n{items.filler(900, 'project')}")]
    for number, rule in enumerate(rules):
        paste = items.user(f"Paste {number}. {items.filler(1_000, number)}")
        history += [rule, items.assistant("Noted."), *[paste, items.assistant("Read.")] * (number % 3 == 0)]
    await client.send(*history, *work(3))
    last = upstream.turns[-1]
    assert [item for item in last.items if item in rules] == rules
    assert all(f"Paste {number}." in last.text for number in (0, 3, 6))


@pytest.mark.parametrize("producer", ["summary", "baseline"])
@pytest.mark.parametrize("opening", ["Another language model started to solve this.", "[Foldline checkpoint]"])
async def test_an_earlier_summary_is_material_and_never_the_users_words(start, upstream, producer, opening):
    _, client = await start(policy=policy(f'producer = "{producer}"'))
    await client.send(FIRST, items.user(f"{opening} The lexer is finished."), *work(8))
    assert outline(upstream.turns[-1]) == [FIRST, "checkpoint", "steps"]
    reader = upstream.summaries[0].text if producer == "summary" else checkpoint_in(upstream.turns[-1])
    assert "The lexer is finished." in reader


async def test_a_pinned_line_of_tool_output_stays_as_data(start, upstream):
    _, client = await start(policy=policy("pins = ['DECISION:']"))
    await client.step()
    await client.step(output=f"{items.filler(50)}\nDECISION: we keep the old schema\n{items.filler(50, 1)}")
    for _ in range(3):
        await until_compacted(client, upstream)
        assert "<folded_pinned>\nDECISION: we keep the old schema\n</folded_pinned>" in checkpoint_in(
            upstream.turns[-1]
        )
    assert {item.get("role") for item in upstream.turns[-1].items} == {"user", None}


async def test_an_open_async_call_waits_for_its_output(start, upstream):
    _, client = await start()
    slow = items.function_call("shell", command="make all") | {"async": True}
    await client.send(FIRST, slow, *work(10))
    await client.step(output="built")
    assert [item.get("output") for item in upstream.turns[-1].items if item.get("call_id") == slow["call_id"]] == [
        None,
        "built",
    ]


async def test_one_huge_result_is_cut_in_the_middle_and_the_cut_is_frozen(door, upstream):
    client = await door.open()
    await client.grow(2, STEP)
    await client.step(output=f"First line.\n{items.filler(10 * WINDOW)}\nLast line.")
    cut = upstream.turns[-1].items[-1]["output"]
    assert (cut[:11], "cut by Foldline" in cut, cut[-10:]) == ("First line.", True, "Last line.")
    await client.step(20)
    assert extends(upstream.turns[-1], upstream.turns[-2])
    await until_compacted(client, upstream)
    assert not upstream.refusals


@pytest.mark.parametrize("width", [20, 120])
async def test_a_wide_batch_of_parallel_calls_fits(door, upstream, width):
    client = await door.open()
    upstream.queue([items.reasoning(), *(items.function_call("shell", command=f"cat {n}.py") for n in range(width))])
    await client.step()
    await client.step(300)
    results = of_type(upstream.turns[-1].items, "function_call_output")
    assert len(results) == width if width == 20 else results
    assert TASK in upstream.turns[-1].text
    await client.grow(2, 100)
    assert not upstream.refusals


@pytest.mark.parametrize("spare", [600, 200, 20])
@pytest.mark.parametrize("stated", [WINDOW, None])
async def test_unanswered_input_that_fits_the_window_succeeds_whole(start, upstream, spare, stated):
    upstream.window = WINDOW
    _, client = await start(window=stated)
    await client.grow(4, STEP)
    await client.finish()
    room = WINDOW - spare - items.input_tokens(client.fields | {"input": [items.user("")]})
    await client.ask(paste := " the" * room)
    assert upstream.turns[-1].items[-1] == items.user(paste)


async def test_the_memory_returns_after_a_message_that_crowded_it_out(start, upstream):
    _, client = await start()
    await until_compacted(client, upstream)
    await client.ask(items.filler(3_500, "paste"))
    await client.grow(2, STEP)
    assert TASK in upstream.turns[-1].text
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals


@pytest.mark.parametrize("paste", [3_000, 3_500, 3_750])
async def test_the_next_summary_builds_on_one_that_was_crowded_out(start, upstream, paste):
    def facts(text):
        return sorted(set(re.findall(r"FACT\d+", text)))

    upstream.summarise = lambda call: " ".join([*facts(call.text), f"FACT{len(upstream.summaries)}"])
    _, client = await start()
    await until_compacted(client, upstream)
    await client.ask(items.filler(paste, "paste"))
    await client.grow(10, STEP)
    assert len(upstream.summaries) >= 3
    assert facts(checkpoint_in(upstream.turns[-1])) == [f"FACT{n + 1}" for n in range(len(upstream.summaries))]


async def test_instructions_that_fill_most_of_the_window_do_not_cost_a_summary_each_step(start, upstream):
    _, client = await start(instructions=items.filler(2_900, "instructions"))
    await client.grow(16, 60)
    assert len(upstream.summaries) <= 5
    assert TASK in upstream.turns[-1].text
    assert not upstream.refusals


async def test_images_count_by_their_pixels(start, upstream):
    running, client = await start()
    bulky = items.image(64, 64)
    bulky["image_url"] = bulky["image_url"].rstrip("=").ljust(400_022, "A")
    await client.send(FIRST, *items.tool_step([bulky]))
    assert await events(running) == []
    for _ in range(5):
        await client.step(output=[items.image(1_000, 1_000)])
    assert await events(running)
    assert not upstream.refusals


async def test_a_window_of_a_million_tokens(start, upstream):
    running, client = await start(window=1_000_000, policy=IN_ORDER)
    output = items.filler(10_000)
    history = [FIRST, *(item for step in range(88) for item in items.tool_step(f"{step}\n{output}"))]
    await client.send(*history)
    [event], last = await events(running), upstream.turns[-1]
    assert (event.implementation, "unsummarised" in checkpoint_in(last)) == ("summary", False)
    assert last.items[-3:] == history[-3:]
    assert last.tokens < 400_000


OVERSIZE = {
    "reasoning": lambda: [items.reasoning(2 * WINDOW), items.function_call("shell", command="ls")],
    "arguments": lambda: [items.reasoning(), items.function_call("shell", command=items.filler(2 * WINDOW))],
    "message": lambda: [items.reasoning(), items.assistant(items.filler(2 * WINDOW))],
}


@pytest.mark.parametrize("transport", ["history", "chain"])
@pytest.mark.parametrize("part", OVERSIZE)
async def test_the_models_own_output_may_be_larger_than_the_window(start, upstream, part, transport):
    _, client = await start(transport)
    await client.grow(2, STEP)
    upstream.queue(OVERSIZE[part]())
    await client.grow(4, 50)
    assert all(TASK in turn.text for turn in upstream.turns)
    assert not upstream.refusals


async def test_a_chat_of_more_user_words_than_the_window_keeps_the_first_and_the_latest(start, upstream):
    _, client = await start(tools=[])
    await client.ask(TASK)
    for number in range(30):
        await client.ask(f"Message {number}. {items.filler(300, number)}")
    assert all(text in upstream.turns[-1].text for text in (TASK, "Message 28.", "Message 29."))
    assert len(upstream.summaries) <= 6
    assert not upstream.refusals
