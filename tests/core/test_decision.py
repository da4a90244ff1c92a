"""From a request's size, the settings and the signals, to a decision. The limit is 100,000 unless a case says."""

import pytest

from foldline.context.decision import Decision, Need, Pressure, Signals, decide, phase
from foldline.policy import Settings
from tests.core.notation import view_of

PREPARE, COMPACT, NOW = Need.PREPARE, Need.WHEN_READY, Need.NOW


def decided(tokens, limit=100_000, **given):
    def among(names):
        return {name: given.pop(name) for name in names if name in given}

    pressure, signals = Pressure(tokens, limit, **among(Pressure._fields)), Signals(**among(Signals._fields))
    return decide(pressure, Settings(**given), signals)


@pytest.mark.parametrize(
    ("tokens", "given", "expected"),
    [
        (74_000, {}, None),
        (78_000, {}, Decision("auto", "context_limit", PREPARE)),
        (84_999, {}, Decision("auto", "context_limit", PREPARE)),
        (85_000, {}, Decision("auto", "context_limit", COMPACT)),
        (97_000, {}, Decision("auto", "context_limit", COMPACT)),
        (97_001, {}, Decision("auto", "context_limit", NOW)),
        (50_000, {"compact_at": 0.5}, Decision("auto", "context_limit", COMPACT)),
        (5_000_000, {"limit": None}, None),
        # Nothing is prepared where nothing would be waited for, or policy forbids it.
        (80_000, {"producer": "baseline"}, None),
        (80_000, {"producer": "reset"}, None),
        (80_000, {"background": False}, None),
        (80_000, {"budgets": {"recent_steps": 0}}, None),
        # A limit in bytes or images counts as one in tokens does.
        (1_000, {"fill": 0.5}, None),
        (1_000, {"fill": 0.9}, Decision("auto", "context_limit", COMPACT)),
        (1_000, {"fill": 1.1}, Decision("auto", "context_limit", NOW)),
        # Growth is counted from the last checkpoint.
        (47_000, {"last_size": 30_000, "compact_after": 20_000}, None),
        (49_000, {"last_size": 30_000, "compact_after": 20_000}, Decision("auto", "growth", PREPARE)),
        (50_000, {"last_size": 30_000, "compact_after": 20_000}, Decision("auto", "growth", COMPACT)),
        (85_000, {"last_size": 80_000, "compact_after": 20_000}, Decision("auto", "context_limit", COMPACT)),
        # The client's own threshold.
        (39_999, {"client_threshold": 40_000}, None),
        (40_000, {"client_threshold": 40_000}, Decision("client", "client_threshold", COMPACT)),
        (85_000, {"client_threshold": 90_000}, Decision("auto", "context_limit", COMPACT)),
    ],
    ids=str,
)
def test_by_size(tokens, given, expected):
    assert decided(tokens, **given) == expected


@pytest.mark.parametrize(
    ("tokens", "given", "expected"),
    [
        (10, {"order": "now"}, Decision("manual", "user_requested", NOW)),
        (10, {"order": "reset"}, Decision("manual", "user_requested", NOW, producer="reset")),
        (10, {"overflowed": True}, Decision("auto", "overflow", NOW)),
        (10, {"unreadable": True}, Decision("auto", "comp_hash_changed", NOW)),
        (10, {"client_asked": True, "producer": "auto"}, Decision("client", "client_requested", NOW, "summary")),
        (10, {"client_asked": True, "producer": "baseline"}, Decision("client", "client_requested", NOW)),
        # A change of model matters only once the history doesn't fit.
        (10, {"larger_model": "big", "other_family": True}, None),
        (90_000, {"larger_model": "big"}, Decision("auto", "model_downshift", COMPACT, model="big")),
        (10, {"larger_model": "big", "overflowed": True}, Decision("auto", "model_downshift", NOW, model="big")),
        (90_000, {"other_family": True}, Decision("auto", "comp_hash_changed", NOW)),
        # Whoever asked comes first.
        (99_000, {"order": "now", "overflowed": True}, Decision("manual", "user_requested", NOW)),
        (10, {"client_asked": True, "order": "reset"}, Decision("client", "client_requested", NOW, "summary")),
    ],
    ids=str,
)
def test_by_signal(tokens, given, expected):
    assert decided(tokens, **given) == expected


@pytest.mark.parametrize(
    ("history", "expected"),
    [("U", "pre_turn"), ("U A U", "pre_turn"), ("U c1 r1 U", "pre_turn"), ("U c1 r1", "mid_turn")],
)
def test_phase(history, expected):
    assert phase(view_of(history)) == expected
