import contextlib
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from foldline.errors import ConfigError
from foldline.policy import Settings, load_policy
from foldline.policy.catalogue import known_model
from foldline.policy.document import Document
from foldline.policy.presets import PRESETS
from tests.policy.helpers import ALICE, caller

RULE = '[[rules]]\nname = "r"\n'
HOOK = '[[defaults.hooks]]\nevent = "pre_compact"\n'
SECRET = "sk-live-0123456789abcdefghij"

FAULTS = [
    ("[defaults]\ncompact_att = 0.5", "defaults.compact_att: unknown key; the nearest valid key is compact_at"),
    ("[defaults.budgets]\nindx = 5", "defaults.budgets.indx: unknown key; the nearest valid key is index"),
    ("[defaults]\nindex = 5", "nearest valid key is budgets.index"),
    ("compact_at = 0.5", "compact_at: unknown key; the nearest valid key is defaults.compact_at"),
    ("[default]\nrecall = false", "nearest valid key is defaults"),
    (RULE + 'match.modle = "x"', "rules[0].match.modle: unknown key; the nearest valid key is model"),
    (RULE + 'model = "x"', "nearest valid key is match.model"),
    ('[models."gpt-4.1"]\nwindw = 9000', "models.'gpt-4.1'.windw: unknown key; the nearest valid key is window"),
    ("[models.gpt-4.1]\nwindow = 9000", "put a name that has dots in quotes"),
    ('[defaults]\nproducer = "sumary"', "defaults.producer: unknown value; the nearest valid value is summary"),
    ('[defaults]\nlocked = ["truncate"]', "nearest valid key is truncation"),
    ('[defaults]\nlocked = "yes"', "defaults.locked: should be true, false or a list of keys"),
    ("[defaults]\ncompact_at = 85", "defaults.compact_at: should be less than or equal to 1"),
    ('[defaults]\ncompact_at = "0.5"', "should be a number, without quotes"),
    ("[defaults]\ncompact_at = true", "should be a number"),
    ("[defaults]\nretention_days = nan", "defaults.retention_days"),
    ("[defaults.quota]\naccount = true", "defaults.quota.account: should be a whole number"),
    ("[defaults.quota]\naccount = 20.000", "defaults.quota.account: should be a whole number"),
    ('[defaults]\nshadow = "no"', "should be true or false"),
    ("[defaults]\nrecall = true\nRecall = false", "is set twice"),
    ("[defaults]\nredact = ['ok', '(']", "defaults.redact[1]: is not a regular expression: missing )"),
    ("[defaults]\nredact = ['x*']", "matches empty text"),
    ('[defaults]\nredact = ["\\bkey"]', "use 'single quotes'"),
    ("[defaults]\nredact = 'key'", "defaults.redact: should be a list"),
    (RULE, "rules[0].match: is required"),
    (RULE + "match = {}", "rules[0].match: needs a model"),
    (RULE + "match.model = []", "rules[0].match.model: is empty"),
    ((RULE + 'match.model = "x"\n') * 2, "two rules are named 'r'"),
    (f'[accounts]\nalice = "{ALICE}"\n{RULE}match.account = "alcie"', "nearest valid account is alice"),
    (f'[accounts]\na = "{ALICE}"\nb = "{ALICE.upper()}"', "has two names"),
    (f'[accounts]\nalice = "{SECRET}"', "accounts.alice[0]: should be an account id"),
    (f'{RULE}match.account = "{SECRET}"', "unknown account"),
    (f'{RULE}match.header.Authorization = "Bearer {SECRET}"', "carries a credential"),
    ('account_header = "api-key"', "account_header: is a header that carries a credential"),
    (HOOK, "defaults.hooks[0]: needs either a command or a url"),
    (HOOK + 'command = "echo hi"', "command: should be a list"),
    (HOOK + 'command = ["echo hi"]', "there is no shell"),
    (HOOK + 'command = ["./missing"]', "not a program"),
    (HOOK + 'url = "http://127.0.0.1/"', "secret_env: is required for a webhook"),
    (HOOK + 'url = "http://127.0.0.1/"\nsecret_env = "UNSET_HOOK_KEY"', "UNSET_HOOK_KEY is not set"),
    (HOOK + f'url = "http://127.0.0.1/"\nsecret_env = "{SECRET}"', "not the key itself"),
    (HOOK + f'url = "http://me:{SECRET}@127.0.0.1/"', "holds a credential"),
    (HOOK + f'url = "http://me:{SECRET}/"', "should be an http"),
    (HOOK + 'url = "ftp://127.0.0.1/"', "should be an http"),
    ('extends = "econmy"', "nearest valid preset is economy"),
    ('extends = "policy.toml"', "in a circle"),
    ('extends = "a\\u0000b"', "extends: holds a control character"),
    ('"\\u001b[2J\\n" = 1', "unknown key"),
    ("[defaults\n", "is not valid TOML: Expected ']' at the end of a table declaration (at line 1"),
    ("a = " + "[" * 5000, "is not valid TOML"),
    ("# nothing yet\n", "is empty"),
    ("[defaults]".encode("utf-16"), "is not UTF-8"),
    ("#" * (1 << 21), "is larger than 1 MiB"),
]


@pytest.mark.parametrize(("text", "expected"), FAULTS, ids=[expected for _, expected in FAULTS])
def test_a_fault_is_one_line_with_the_file_key_and_cause(write, text, expected):
    path = write(text)
    with pytest.raises(ConfigError) as raised:
        load_policy(path)
    message = str(raised.value)
    assert message.startswith(path) and message.isprintable()
    assert expected in message
    assert SECRET not in message


def test_a_folder_or_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match="directory"):
        load_policy(str(tmp_path))
    with pytest.raises(ConfigError, match=r"gone\.toml: no such file$"):
        load_policy(str(tmp_path / "gone.toml"))


def test_a_file_as_windows_saves_it_is_the_same_policy(load):
    clean = load('extends = "economy"\n[defaults]\nproducer = "reset"\npinned_rules = ["""A\nB"""]\n')
    saved = '\ufeffExtends = "Economy"\r\n\r\n[DEFAULTS]\r\nProducer = "Reset"\r\npinned_rules = ["""A\r\nB"""]'
    assert load(saved).label == clean.label
    assert clean.resolve(caller()).settings.pinned_rules == ("A\nB",)


def test_a_pattern_is_anchored_at_each_line(load):
    [pattern] = load("defaults.redact = ['^password=.*$']").document.defaults.redact
    assert pattern.sub("", "user=a\npassword=b\nport=1") == "user=a\n\nport=1"


def test_the_hash_follows_the_meaning_and_not_the_comments(load):
    first = load("[defaults]\nredact = ['a']")
    assert load("# why\n[defaults]\nredact = ['a']").label == first.label
    assert load("[defaults]\nredact = ['b']").label != first.label


@pytest.mark.parametrize("name", PRESETS)
def test_extending_a_preset_changes_only_what_the_file_states(load, name):
    preset = load_policy(name).resolve(caller()).settings
    extended = load(f'extends = "{name}"\n[defaults]\nbudgets.summary = 7').resolve(caller()).settings
    assert extended == preset.model_copy(update={"budgets": preset.budgets.model_copy(update={"summary": 7})})
    assert (preset == Settings()) == (name == "default")


def test_a_file_extends_another_and_each_keeps_its_own_folder(write, load, tmp_path):
    write("#!/bin/sh\n", "base/run")
    (tmp_path / "base/run").chmod(0o755)
    base = f"""
        defaults = {{ redact = ['a'], compact_at = 0.5, hooks = [{{ event = "pre_compact", command = ["./run"] }}] }}
        accounts.alice = "{ALICE}"
        models.m = {{ window = 1000, shared = true }}
        rules = [{{ name = "base", match.model = "m*", recall = false }}]
    """
    write(base, "base/org.toml")
    policy = load("""
        extends = "base/org.toml"
        defaults.redact = ['b']
        models.m.window = 2000
        rules = [{ name = "own", match.account = "alice" }]
    """)
    resolved = policy.resolve(caller("m"))
    assert [pattern.pattern for pattern in resolved.settings.redact] == ["a", "b"]
    assert (resolved.rule, resolved.settings.compact_at) == ("base", 0.5)
    assert resolved.settings.hooks[0].program == str(tmp_path / "base/run")
    assert policy.resolve(caller("m", ALICE)).rule == "own"
    assert (policy.limits("m").window, policy.limits("m").shared) == (2000, True)


def test_a_fault_in_an_extended_file_names_that_file(write, load):
    write("[defaults]\nrecal = true", "base.toml")
    with pytest.raises(ConfigError, match=r"base\.toml: defaults\.recal: "):
        load('extends = "base.toml"')


def test_the_most_specific_model_table_applies(load):
    policy = load('[models]\n"*".window = 1000\n"gpt-4o*".window = 2000\n"gpt-4o".window = 3000')
    assert [policy.limits(name).window for name in ("x", "gpt-4o-mini", "GPT-4o")] == [1000, 2000, 3000]
    assert load_policy("default").limits("gpt-4o") is None


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("gpt-4o-2024-08-06", (128_000, True, None)),
        ("openai/o3", (200_000, True, None)),
        ("gpt-4.1-mini", (1_047_576, True, None)),
        ("gpt-5", (272_000, False, None)),
        ("gpt-5.1-codex-max", (272_000, False, None)),
        ("gpt-5.4-mini-2026-03-17", (272_000, False, None)),
        ("gpt-4", (8_192, True, None)),
        ("deepseek-r1", None),  # an open model's window depends on who runs it
        ("gpt-oss-20b", None),
        ("gpt-5.4", (922_000, False, None)),
        ("gpt-5.5-2026-04-23", (922_000, False, "2911")),
        ("gpt-5.6-sol", (922_000, False, "3000")),
        ("OpenAI/GPT-6.3-astra", (922_000, False, "3000")),
        *((name, None) for name in ("gpt-5.7", "gpt-5.10", "gpt-50", "gpt-5-chat-latest", "my-gpt-5", "")),
    ],
)
def test_known_models(model, expected):
    limits = known_model(model)
    assert (limits and (limits.window, limits.shared, limits.comp_hash)) == expected


def test_a_key_is_suggested_only_when_one_is_near(tmp_path):
    (path := tmp_path / "policy.toml").write_text("[defaults]\nbanana = 1")
    with pytest.raises(ConfigError, match=r"defaults\.banana: unknown key$"):
        load_policy(str(path))


VALUES = ["0", "-1", "0.5", "1e400", "true", "false", "''", "'x'", "[]", "[1]", "['x']", "[{}]", "{}", "2027-01-01"]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.sampled_from(list(Document.dotted_keys())), st.sampled_from(VALUES))
def test_any_value_under_any_key_is_refused_or_survives_a_round_trip(key, value):
    document = None
    with contextlib.suppress(ValidationError):
        document = Document.model_validate(tomllib.loads(f"{key} = {value}"))
    if document:
        assert Document.model_validate(document.model_dump(mode="json", exclude_unset=True)) == document
