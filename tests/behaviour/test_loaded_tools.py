"""Tools that a history defines stay in force across checkpoints, and never fill the window."""

import random

import pytest

from foldline.formats.responses.governing import governing
from tests.behaviour.helpers import IN_ORDER, NOW, of_type
from tests.support import items
from tests.support.responses import Item

WINDOW = 16_000
NOTICE = "search for it again"


def tool(number, version=0):
    return items.function_tool(f"tool_{number}", f"Version {version}. " + items.filler(8, number))


def namespaced(tools):
    return [{"type": "namespace", "name": "shop", "description": "The shop.", "tools": tools}]


def search(step, tools):
    return [
        {"type": "tool_search_call", "call_id": f"call_{step}", "arguments": {"query": "q"}},
        {"type": "tool_search_output", "call_id": f"call_{step}", "tools": tools},
    ]


def update(**fields):
    return {"type": "configuration_update", **fields}


def loaded(given):
    found = [each for item in of_type(given, "tool_search_output") for each in item["tools"]]
    return [member["name"] for each in found for member in each.get("tools", [each])]


def carried(history, budget=100_000):
    return [item.value for item in governing([Item.of(value) for value in history], budget)]


@pytest.fixture
async def sent(upstream, proxy, agent):
    """What the model is given for a task and these steps."""
    client = await agent((await proxy(WINDOW, IN_ORDER)).url)
    upstream.script = lambda call: "Fine."

    async def send(steps, question="Go on."):
        history = [items.user("Stock the shop."), *steps, *items.history(8, 450)[1:], items.user(question)]
        reply = await client.request("POST", "/responses", client.fields | {"input": history}, NOW)
        assert reply.ok, reply.error
        return upstream.turns[-1].items

    return send


@pytest.mark.parametrize("grouped", [list, namespaced])
async def test_searches_that_overlap_keep_each_tool_once(sent, grouped):
    dice = random.Random(0)
    results = [grouped([tool(number) for number in dice.sample(range(20), 8)]) for _ in range(100)]
    given = await sent([item for step, tools in enumerate(results) for item in search(step, tools)])
    assert sorted(loaded(given)) == sorted(f"tool_{number}" for number in range(20))
    assert NOTICE not in items.text_of(given)


@pytest.mark.parametrize("grouped", [list, namespaced])
@pytest.mark.parametrize("question", [5, 14_000])
async def test_past_the_budget_the_newest_stay_and_the_model_is_told(sent, grouped, question):
    steps = [item for step in range(400) for item in search(step, grouped([tool(step)]))]
    given = await sent(steps, items.filler(question))
    assert loaded(given)[-2:] == ["tool_398", "tool_399"] and "tool_0" not in loaded(given)
    assert items.text_of(given).count(NOTICE) == 1


@pytest.mark.parametrize(
    "define",
    [
        lambda tools: {"type": "additional_tools", "role": "developer", "tools": tools},
        lambda tools: update(tools={"add": [{"definition": each} for each in tools]}),
        lambda tools: update(tools={"replace": [{"definition": each} for each in tools]}),
    ],
    ids=["additional_tools", "add", "replace"],
)
async def test_tools_that_are_defined_again_and_again_are_carried_once(sent, define):
    turns = [[items.assistant("Done."), define([tool(step % 3, step), tool(9, step)])] for step in range(200)]
    text = str(await sent([item for turn in turns for item in turn]))
    assert [step for step in range(200) if f"Version {step}. " in text] == [197, 198, 199]
    assert text.count("tool_9") == 1


def test_an_unloaded_tool_does_not_come_back_in_an_older_version():
    large = items.function_tool("tool_1", items.filler(500))
    assert loaded(carried([*search(0, [tool(1), tool(2)]), *search(1, [large])], 300)) == ["tool_2"]


def test_a_setting_stays_until_that_very_setting_changes():
    shape, brief = update(text={"format": {"type": "json_object"}}), update(text={"verbosity": "low"})
    history = [update(reasoning={"effort": "high"}, text=shape["text"]), update(text={"verbosity": "high"}), brief]
    history.append(update(reasoning={"effort": "low"}))
    assert of_type(carried(history), "configuration_update") == [shape, brief, history[-1]]


def active_after(history):
    """The tools in force, as the SDK describes the updates. A reference to an undefined tool raises KeyError."""
    known, active = {}, set()
    for item in history:
        changes = item.get("tools", [])
        if isinstance(changes, list):
            changes = {"add": [{"definition": each} for each in changes]}
        if "replace" in changes:
            active = set()
        for entry in changes.get("add", []) + changes.get("replace", []):
            each = entry.get("definition") or known[entry["reference"]["name"]]
            known[each["name"]] = each
            active.add(each["name"])
        active -= {known[reference["name"]]["name"] for reference in changes.get("remove", [])}
    return {name: known[name] for name in active}, known


@pytest.mark.parametrize("seed", range(60))
def test_what_is_carried_leaves_the_same_tools_in_force(seed):
    dice, history = random.Random(seed), search("first", [tool(number) for number in range(5)])
    for step in range(dice.choice([4, 10, 200])):
        tools = [tool(number, step) for number in dice.sample(range(5), 2)]
        references = [{"type": "function", "name": each["name"]} for each in tools]
        entries = [{"definition": tools[0]}, {"reference": references[1]}]
        history += dice.choice(
            [
                search(step, tools),
                [{"type": "additional_tools", "role": "developer", "tools": tools}],
                [update(tools={"add": entries})],
                [update(tools={"remove": references})],
                [update(tools={"replace": entries[: dice.randrange(3)]})],
            ]
        )
    kept = carried(history)
    assert active_after(kept) == active_after(history)
    assert str(kept).count("Version") <= 5 * 4  # one from each kind of item, and one for a reference
