"""How a window is shared among the parts of a replacement."""

from dataclasses import astuple, replace

import pytest

from foldline.context import decision
from foldline.context.budgets import STAND_IN, Needs
from foldline.context.sizes import NO_LIMIT
from foldline.policy import Budgets, Settings
from tests.core.notation import room

PARTS = ("user_messages", "answers", "plan", "in_hand", "recent_steps", "baseline", "index", "summary")
PLENTY = dict.fromkeys(("typed", "answers", "plan", "in_hand", "injected", "pinned", "summary"), 1_000_000)


@pytest.mark.parametrize("part", PARTS)
def test_a_budget_that_policy_sets_holds_in_any_large_window_and_shrinks_in_a_small_one(part):
    small, usual, huge = [room(limit, **{part: 3_000}).budget(part) for limit in (4_000, 128_000, 1_000_000)]
    assert 0 < small <= 1_000 and usual == huge == 3_000


def test_a_budget_that_is_left_unset_grows_with_a_large_window():
    assert room(1_000_000).budget("recent_steps") > room(128_000).budget("recent_steps") >= Budgets().recent_steps


@pytest.mark.parametrize("limit", [3_000, 8_000, 128_000, 1_000_000])
def test_the_parts_leave_room_to_go_on_however_much_they_want(limit):
    parts = room(limit, fixed=limit // 4).parts(Needs(**PLENTY))
    assert parts.total <= limit * 3 / 4 * STAND_IN
    assert min(astuple(parts)) > 0


def test_a_part_that_needs_little_gets_all_of_it():
    parts = room(8_000).parts(Needs(**PLENTY | {"typed": 40, "pinned": 10}))
    assert (parts.user_messages, parts.pinned) == (40, 10)


def test_what_is_in_hand_follows_the_agents_reliance_unless_policy_sets_it():
    assert [room(128_000).for_files(reliance, has_tools=True) for reliance in (0.5, 1.5)] == [4_000, 12_000]
    assert room(128_000, in_hand=8_000).for_files(1.5, has_tools=True) == 8_000


def test_what_is_in_hand_grows_past_its_budget_only_into_free_room():
    usual, more = (room(64_000).parts(Needs(typed=12_000, answers=4_000, in_hand=size)) for size in (8_000, 12_000))
    assert usual.in_hand == 8_000 < more.in_hand < 12_000
    assert replace(more, in_hand=8_000) == usual and more.total <= 64_000 * STAND_IN


def test_squeezing_takes_from_the_largest_parts_first():
    parts = room(128_000).parts(Needs(**PLENTY | {"typed": 40}))
    squeezed = parts.squeezed(1_000)
    assert squeezed.user_messages == 40 and 900 < squeezed.total <= 1_000
    assert all(after <= before for after, before in zip(astuple(squeezed), astuple(parts), strict=True))


@pytest.mark.parametrize(("ratio", "limit"), [(1, 100_000), (1.25, 80_000), (0.5, 100_000)])
def test_the_room_shrinks_where_the_upstream_counts_more_tokens_and_never_grows(ratio, limit):
    space = decision.budget(decision.Pressure(90_000, 100_000, ratio=ratio), Settings(), 5_000, NO_LIMIT)
    assert (space.limit, space.room) == (limit, int(limit * 0.97) - 5_000)
