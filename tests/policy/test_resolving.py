import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foldline.errors import ApiError
from foldline.policy import Quota, Settings, load_policy
from tests.policy.helpers import ALICE, BOB, caller

POLICY = f"""
[defaults]
redact = ['secret']
pins = ['pin']
pinned_rules = ["Be kind."]
hooks = [{{ event = "pre_compact", command = ["true"] }}]
budgets.index = 111
quota = {{ account = 1000, period = "week" }}
locked = ["producer"]

[accounts]
alice = ["{ALICE}"]

[[rules]]
name = "alice-mini"
match = {{ account = "alice", model = ["*-mini", "*-nano"] }}
redact = ['other']
pins = []
pinned_rules = ["Be brief.", "Be kind."]
hooks = [{{ event = "post_compact", command = ["true"] }}]
budgets.summary = 222
quota.account = false
locked = ["recall"]
shadow = true

[[rules]]
name = "codex"
match.client = "codex*"

[[rules]]
name = "staged"
match.header.X-Stage = "*"
"""


@pytest.mark.parametrize(
    ("who", "rule"),
    [
        (caller("gpt-5-mini", ALICE, "codex_cli_rs/1"), "alice-mini"),
        (caller("gpt-5-nano", ALICE), "alice-mini"),
        (caller("gpt-5", ALICE), None),
        (caller("gpt-5-mini", BOB, "Codex Desktop"), "codex"),
        (caller(client="not-codex"), None),
        (caller(x_stage=""), "staged"),
        (caller("x" * 10_000 + "-mini", ALICE), "alice-mini"),
    ],
)
def test_the_first_rule_whose_conditions_all_hold_wins(load, who, rule):
    policy = load(POLICY)
    policy.resolve(caller())  # another caller's answer is in the cache
    resolved = policy.resolve(who)
    assert resolved.rule == rule
    assert resolved.label == (f"policy/{rule}@{policy.hash}" if rule else f"policy@{policy.hash}")


def test_a_rule_adds_to_lists_and_merges_tables(load):
    ruled = load(POLICY).resolve(caller("a-mini", ALICE)).settings
    assert [pattern.pattern for pattern in ruled.redact + ruled.pins] == ["secret", "other", "pin"]
    assert ruled.pinned_rules == ("Be kind.", "Be brief.")
    assert [hook.event for hook in ruled.hooks] == ["pre_compact", "post_compact"]
    assert (ruled.budgets.index, ruled.budgets.summary) == (111, 222)
    assert ruled.quota == Quota(account=None, period="week")
    assert ruled.locks("producer") and ruled.locks("recall") and not ruled.locks("manual")


def test_an_account_is_known_by_its_name_or_else_its_id(load):
    policy = load(POLICY)
    assert [policy.resolve(caller(account=account)).account_name for account in (ALICE, BOB)] == ["alice", BOB]


def test_a_header_names_the_account_only_behind_a_gateway(load):
    claim = caller("a-mini", BOB, x_team="alice")
    assert load(POLICY).resolve(claim).rule is None
    behind = load('account_header = "X-Team"\n' + POLICY)
    assert behind.account_header == "x-team"
    assert (behind.resolve(claim).rule, behind.resolve(claim).account_name) == ("alice-mini", "alice")
    assert behind.resolve(caller(x_team="\udcff")).account_name == "?"


def test_a_policy_for_replay_has_no_side_effects_under_any_rule(load):
    policy = load(POLICY)
    for who in (caller(), caller("a-mini", ALICE)):
        inert = {"hooks": (), "quota": Quota(), "shadow": False}
        expected = policy.resolve(who).settings.model_copy(update=inert)
        assert policy.without_side_effects().resolve(who).settings == expected


def test_a_client_adjusts_its_own_request_only():
    policy = load_policy("economy")
    header = (
        'Compact_At = 0.6; budgets.index=2000;recall=False; compact_after=false; summary_model=a/b:1; producer="auto";'
    )
    resolved = policy.resolve(caller(x_foldline_policy=header))
    got = resolved.settings
    assert (got.compact_at, got.budgets.index, got.recall, got.compact_after) == (0.6, 2000, False, None)
    assert (got.summary_model, got.producer) == ("a/b:1", "auto")
    assert got.budgets.recent_steps == policy.document.defaults.budgets.recent_steps
    assert resolved.label == f"{policy.label}+header"
    assert policy.resolve(caller()).settings == policy.document.defaults


@pytest.mark.parametrize(
    ("locked", "ignored"),
    [
        ("true", ("compact_at", "budgets.index")),
        ('["budgets"]', ("budgets.index",)),
        ('["budgets.index"]', ("budgets.index",)),
        ('["budgets.summary", "compact_at"]', ("compact_at",)),
    ],
)
def test_a_locked_key_is_ignored(load, locked, ignored):
    resolved = load(f"defaults.locked = {locked}").resolve(caller(x_foldline_policy="compact_at=0.6; budgets.index=1"))
    assert resolved.ignored == ignored
    assert resolved.settings.compact_at == (0.85 if "compact_at" in ignored else 0.6)
    assert resolved.settings.budgets.index == (1500 if "budgets.index" in ignored else 1)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("compact_a=0.5", "nearest valid key is compact_at"),
        ("compact_at=2", "compact_at: should be less than or equal to 1"),
        ("compact_at=nan", "compact_at"),
        ("compact_at", "needs one value"),
        ("budgets={index=1}", "needs one value"),
        ("budgets=1", "should be a table"),
        ("budgets.index=-1", "budgets.index"),
        ("producer=best", "unknown value"),
        ("summary_model=\udcff", "summary_model"),
        ("\udcff=1", "unknown key"),
        ("recall=true;" * 200, "longer than"),
    ],
)
def test_a_bad_adjustment_is_the_clients_error(header, expected):
    with pytest.raises(ApiError, match=expected) as raised:
        load_policy("default").resolve(caller(x_foldline_policy=header))
    assert raised.value.status == 400
    assert raised.value.message.isascii()


GOVERNING = {"hooks", "quota", "pins", "pinned_rules", "injected", "redact", "retention_days", "archive", "shadow"}
GOVERNING |= {"locked", "refuse_ungoverned", "summary_prompt", "summary_calls"}
PARTS = st.tuples(
    st.sampled_from(list(Settings.dotted_keys())),
    st.sampled_from(["1", "true", "false", "['x']", "x", "{account=1}", "hour"]) | st.text(max_size=8),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(PARTS, max_size=3))
@example([("shadow", "true"), ("archive", "false"), ("quota.account", "1")])
def test_no_header_changes_what_governs_the_client(parts):
    try:
        got = load_policy("default").resolve(caller(x_foldline_policy=";".join(map("=".join, parts)))).settings
    except ApiError as error:
        assert error.status == 400
    else:
        assert got.model_dump(include=GOVERNING) == Settings().model_dump(include=GOVERNING)
