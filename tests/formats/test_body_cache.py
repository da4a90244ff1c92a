"""In every format, the body cache reads what the plain path reads, and parses little more than what changed."""

import json
import random

import pytest

from foldline.context import body_cache, body_reader
from foldline.context.history import History
from foldline.formats.registry import FORMATS
from tests.formats.test_contract import CLIENTS
from tests.support import items
from tests.support.agent import Agent


class Reader:
    def __init__(self, name):
        self.empty, self.cache = History("account", FORMATS[name]), body_cache.BodyCache(1 << 24)
        self.client = Agent("", CLIENTS[name])

    def parsed(self, history):
        """How many items had to be parsed."""
        return len(self.read(history).added)

    def read(self, history, **fields):
        data = json.dumps(self.client.written(self.client.fields | {"input": history}) | fields).encode()
        match = self.cache.match(data, self.empty)
        fast = body_reader.read(data, self.empty, History.extended, match)
        assert facts(fast) == facts(body_reader.read_plain(data, self.empty, History.extended))
        self.cache.remember(fast, match and match.known)
        return fast


def facts(body):
    history = vars(body.history) | {
        name: [item.raw for item in getattr(body.history, name)] for name in ("preamble", "items")
    }
    return history, body.envelope, body.start, body.end, body.boundaries


def step(number):
    return items.tool_step(items.filler(30, number), f"cat part_{number}.py", reasoned=False)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("seed", range(4))
def test_a_history_that_grows_shrinks_and_is_edited_is_read_alike(name, seed):
    dice, reader, steps = random.Random(seed), Reader(name), []
    for number in range(40):
        at, move = dice.randint(0, len(steps)), dice.random()
        if move < 0.1:
            del steps[at:]
        elif move < 0.25:
            steps[at : at + 1] = [step(number)]
        else:
            steps.append(step(number) if move < 0.85 else [items.assistant("Done."), items.user(f"Next {number}.")])
        note = [items.user(f"<status>{number}</status>")] * dice.randint(0, 1)
        reader.parsed([items.user("Review the code."), *(item for each in steps for item in each), *note])


@pytest.mark.parametrize("name", FORMATS)
def test_a_moving_tail_costs_only_the_newest_messages_and_leaves_one_body(name):
    reader, history = Reader(name), [items.user("Review the code.")]
    history += [item for number in range(20) for item in step(number)]
    counts = []
    for number in range(20, 26):
        history += step(number)
        counts.append(reader.parsed([*history, items.user(f"<status>{number}</status>")]))
    assert counts[0] > 40 and max(counts[1:]) <= 4
    assert len(reader.cache) == 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_field_that_changes_is_read_anew_beside_those_that_do_not(name):
    reader, history, tools = Reader(name), [items.user("Review the code."), *step(0)], []
    for number, value in enumerate([1, 12, "a", "ab", [1], [1, 2], {"a": 1}, {"a": 1}, None], 1):
        history += step(number)
        tools.append(reader.read(history, metadata=value, temperature=number).envelope.values["tools"])
    assert all(each is tools[0] for each in tools)
