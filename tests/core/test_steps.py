"""Where a history may be cut. Each bar is the expected output."""

import pytest

from foldline.formats import steps
from tests.core.notation import marked, parse

CUTS = {
    "input that the model hasn't answered": "U U",
    "between turns": "U | A | U | A | U",
    "after each result": "U | c1 r1 | c2 r2 |",
    "not inside a batch of calls": "U | c1 c2 r2 r1 | A |",
    "not after reasoning": "U | T c1 r1 | T A |",
    "not between a message and the call that follows it": "U | A c1 r1 |",
    "between two messages of the model's": "U | A | A |",
    "unless reasoning led to both": "U | T A A |",
    "not around a call that the upstream ran": "U | T H A | U",
    "not at a message that comes before a result": "U | c1 U r1 | A |",
    "not after a call whose result is due": "U | c1 r1 | c2",
    "not after half of a batch": "U | c1 c2 r1",
    "after a call that was abandoned": "U | c1 | U | A |",
    "between an async call and its result": "U | a1 | U | c2 r2 r1 |",
    "between calls that share an id": "U | c1 r1 | c1 r1 |",
}


@pytest.mark.parametrize("expected", CUTS.values(), ids=CUTS)
def test_cuts(expected):
    assert marked(expected, steps.cuts(parse(expected))) == expected


def test_cuts_past_an_earlier_one():
    expected = "U c1 r1 c2 r2 | A |"
    assert marked(expected, steps.cuts(parse(expected), 3)) == expected


@pytest.mark.parametrize("expected", ["| U U", "U A | U D", "U c1 r1 |", "U c1 r1 | U", "U c1 c2 r1 U r2 | U"])
def test_where_unanswered_input_begins(expected):
    assert marked(expected, [steps.settled(parse(expected))]) == expected


def test_where_each_output_of_the_model_starts():
    expected = "U | T A c1 c2 r1 r2 | A U | H A"
    assert marked(expected, steps.output_starts(parse(expected))) == expected


def test_an_async_call_is_carried_until_its_result_comes():
    carried = steps.open_async_calls(parse("U T a1 a2 c3 r3 r1"))
    assert [(call.call_id, call.id) for call in carried] == [("2", "")]


def test_reasoning_that_led_to_nothing_is_dropped():
    user, _, again, reasoning, answer, _ = given = parse("U T U T A T")
    assert steps.without_dangling_reasoning(given) == [user, again, reasoning, answer]
