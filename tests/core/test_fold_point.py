"""Where a history is folded. The bar is the expected output: what precedes it is folded."""

import pytest

from foldline.context import fold_point
from foldline.context.decision import Decision, Need
from foldline.formats import steps
from foldline.formats.items import total_tokens
from tests.core.notation import marked, room, view_of

AUTO, URGENT = Decision("auto", "context_limit", Need.WHEN_READY), Decision("auto", "overflow")
ASKED = Decision("manual", "user_requested")


def choose(text, decision=AUTO, *, recent=1_000, growth=0, keeps_recent=True):
    view, space = view_of(text), room(10_000, recent_steps=recent)
    size = total_tokens(view.history.items)
    return fold_point.choose(view, space, decision, size, growth, keeps_recent=keeps_recent)


CASES = {
    "whole steps are kept up to their budget": ("U c1 r1:7000 c2 r2:900 | c3 r3:400 c4 r4:400", {}),
    "the newest step is kept though it is over": ("U c1 r1:6000 c2 r2:100 | c3 r3:2500", {}),
    "a batch is kept or folded whole": ("U c1 r1:7000 T c2 c3 r2:900 r3:100 | c4 r4:400", {}),
    "unanswered input takes none of the budget": ("U c1 r1:5000 | c2 r2:400 A:400 U:3000", {}),
    "steps still to come take it": ("U c1 r1:7000 c2 r2:400 c3 r3:400 |", {"growth": 1_000}),
    "a budget of nothing keeps nothing": ("U c1 r1:8000 c2 r2:100 |", {"recent": 0}),
    "a reset keeps the step under way": ("U c1 r1:8000 c2 r2:100 | c3 r3:100", {"keeps_recent": False}),
    "a reset between turns keeps no step": ("U c1 r1:8000 A | U", {"keeps_recent": False}),
    "a sliver before one huge step isn't folded": ("| U c1 r1:20 c2 r2:12000", {"decision": URGENT}),
    "a short history is folded on request": ("U A:50 | U", {"decision": ASKED}),
}


@pytest.mark.parametrize(("expected", "options"), CASES.values(), ids=CASES)
def test_fold_point(expected, options):
    found, _ = choose(expected, **options)
    assert marked(expected, [found.best]) == expected


def test_an_earlier_summary_serves_until_it_would_leave_too_much_unfolded():
    text = "U c1 r1:3000 c2 r2:3000 c3 r3:2100 c4 r4:400 c5 r5:400"
    found, _ = choose(text)
    assert marked(text, found.usable) == "U c1 r1:3000 c2 r2:3000 | c3 r3:2100 | c4 r4:400 | c5 r5:400"
    assert set(found.usable) <= set(steps.cuts(view_of(text).history.items))


@pytest.mark.parametrize(("history", "expected"), [("U c1 r1:8000 c2 r2:500", True), ("U c1 r1:500 c2 r2:8000", False)])
def test_a_fold_is_worth_a_cold_cache_only_if_it_frees_room(history, expected):
    assert choose(history)[1] is expected
