"""The commands, on stores written by hand."""

import json
import re
import stat
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from foldline.console import wording
from foldline.errors import ConfigError, StoreError
from tests.console.invented import HOSTILE, invent
from tests.store.samples import conversation, everything, turn

A, B = "abc1" + "0" * 12, "abc2" + "1" * 12


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0"), (999, "999"), (12_345, "12.3k"), (999_999, "1M"), (-4_560_000, "-4.56M")]
)
def test_amounts_have_three_figures(count, text):
    assert wording.amount(count) == text


async def test_list_is_latest_first_and_can_be_narrowed(cli, store):
    assert "no conversations" in (await cli.run("list")).stderr
    store.commit([conversation(A, updated_at=1, label="100%_Done", account="aa", account_name="ops")])
    store.commit([conversation(B, updated_at=2, label="100 undone", account="bb")])

    async def listed(*arguments):
        return [each["id"] for each in await cli.json("list", *arguments)]

    assert await listed() == [B, A]
    assert await listed("-n", 1) == await listed("--account", "b") == [B]
    assert await listed("%_done") == await listed("--account", "ops") == [A]


async def test_a_name_must_match_exactly_one(cli, store):
    store.commit([conversation(A, label="nightly")])
    with pytest.raises(ConfigError, match="no conversation matches"):
        await cli.run("forget", "", "--yes")  # as an unset shell variable would give
    with pytest.raises(ConfigError, match="no account matches"):
        await cli.run("forget", "--account", "", "--yes")
    store.commit([conversation(B)])
    assert (await cli.json("show", "ABC1"))["id"] == (await cli.json("show", "nightly"))["id"] == A
    with pytest.raises(ConfigError, match=f"more than one conversation matches 'abc': {A}, {B}"):
        await cli.run("show", "abc")
    with pytest.raises(ConfigError, match="no checkpoint"):
        await cli.run("diff", A)


async def test_looking_makes_no_store(cli):
    with pytest.raises(ConfigError, match="no store at"):
        await cli.run("list")
    assert not cli.path.exists()


async def test_usage_is_net_of_own_calls_and_keeps_shadow_apart(cli, store):
    now, counts = time.time(), {"raw_tokens": 1_000, "sent_tokens": 200, "input_tokens": 200}
    store.commit(
        [
            conversation("c", account_name="ops"),
            turn("old", at=now - 40 * 86_400, model="a", **counts),
            turn("real", at=now, model="a", **counts),
            turn("own", at=now, model="b", purpose="summary", input_tokens=250, output_tokens=50),
            turn("shadow", at=now + 1, model="a", shadow=True, raw_tokens=200, sent_tokens=130, input_tokens=200),
        ]
    )
    [row] = (await cli.json("usage"))["rows"]
    assert (row["name"], row["turns"], row["net_saved_tokens"], row["shadow_tokens"]) == ("ops", 2, 500, 70)
    by_model = await cli.json("usage", "--by", "model", "--days", 60)
    assert [(row["key"], row["net_saved_tokens"]) for row in by_model["rows"]] == [("a", 1_600), ("b", -300)]
    assert by_model["total"]["net_saved_tokens"] == 1_300
    assert time.strftime("%Y-%m-%d", time.gmtime(now)) in (await cli.run("usage", "--by", "day")).stdout
    assert "shadow mode" in (await cli.run("list")).stderr


@pytest.mark.parametrize("command", ["list", f"show {A}", f"diff {A}", f"diff {A} --full", "usage --by model"])
async def test_stored_text_stays_text(cli, store, command):
    invent(store, A, 5, every=2, text=HOSTILE, label=HOSTILE, model=HOSTILE, client=HOSTILE, account_name=HOSTILE)
    shown = (await cli.run(*command.split())).stdout
    assert r"\x1b]0;owned\x07\x1b[2J\x9b31m\u202e[bold]x[/nope]:smile:" in shown
    assert shown.replace("\n", "").isprintable()
    assert (await cli.run(*command.split(), "--json")).stdout.replace("\n", "").isprintable()


async def test_export_writes_a_private_file_and_overwrites_none(cli, store, tmp_path):
    invent(store, A, 5, every=2, text=HOSTILE)
    path = tmp_path / "history.json"
    await cli.run("export", A, "-o", path)
    with pytest.raises(ConfigError, match="File exists"):
        await cli.run("export", A, "--compacted", "-o", path)
    body = json.loads(path.read_bytes())
    assert (len(body["input"]), body["input"][-1]["output"], body["instructions"]) == (9, HOSTILE, HOSTILE)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


async def test_forget_asks_first(cli, store):
    store.commit(everything(A) + everything(B, root=A, parent=A))
    declined = await cli.run("forget", A, input="n\n")
    assert (declined.exit_code, f"{A} and 1 fork?" in declined.stderr) == (1, True)
    with pytest.raises(ConfigError, match="--yes"):
        await cli.run("forget", A)
    with pytest.raises(ConfigError, match="not both"):
        await cli.run("forget", A, "--account", "acct", "--yes")
    assert len(await cli.json("list")) == 2
    assert "Erased 2 conversations" in (await cli.run("forget", A, input="y\n")).stdout
    assert await cli.json("list") == []


async def test_only_its_own_flag_erases_usage(cli, store):
    store.commit(everything(A))
    with pytest.raises(ConfigError, match="--usage needs --account"):
        await cli.run("forget", A, "--usage", "--yes")
    assert "usage" not in (await cli.run("forget", "--account", "acct", input="y\n")).output
    assert (await cli.json("list"), store.account_spent("acct", "acct", 0).tokens) == ([], 10)
    assert (
        "and the usage of account acct?"
        in (await cli.run("forget", "--account", "acct", "--usage", input="y\n")).stderr
    )
    assert store.account_spent("acct", "acct", 0).tokens == 0


async def test_damage_fails_verify_and_export(cli, store):
    invent(store, A, 5, every=2)
    assert (await cli.run("verify", "--scrub")).exit_code == 0
    store.database.run("DELETE FROM segments WHERE id = ?", f"{A}.1")
    failed = await cli.run("verify")
    assert (failed.exit_code, f"segments {A}.1: missing" in failed.stdout) == (1, True)
    with pytest.raises(StoreError, match="foldline verify"):
        await cli.run("export", A)


def test_ids_are_completed(cli, store):
    window = invent(store, A, 3, every=2)
    invent(store, B, 1)

    def completed(words):
        shell = {"_FOLDLINE_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(len(words.split()) - 1)}
        return CliRunner().invoke(cli.app, env=shell, prog_name="foldline").stdout.split()

    assert completed(f"foldline show --store {cli.path} abc") == [A, B]
    assert completed(f"foldline diff --store {cli.path} f") == [window]
    assert completed(f"foldline show --store {cli.path}.absent abc") == []


def test_registering_the_commands_loads_nothing_heavy():
    script = "import sys, foldline.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "foldline.cli.maintain" in loaded
    assert re.findall(r"foldline\.(?:store|console|wire)|aiohttp|jinja2|psycopg|tiktoken", loaded) == []


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ("ops GPT", [A]),
        ("ops claude", []),
        ("ПРИВЕТСТВУЮЩИЕ", [A]),
        ("STRASSE", [B]),
        ("émile straße", [B]),
        ("f00002", [B]),
    ],
)
async def test_a_search_needs_every_word_in_any_letter_case(cli, store, search, found):
    store.commit([conversation(A, account_name="ops", model="gpt-5", label="Приветствующие")])
    invent(store, B, 3, every=2, model="claude", label="Émile, Straße")
    assert [each["id"] for each in await cli.json("list", search)] == found


@pytest.mark.parametrize(
    ("oversize", "own", "listed", "shown"),
    [(True, 500, "n/a", "n/a: without"), (False, 500, "-400", "-400 tokens"), (True, 30, "70", "70 tokens")],
)
async def test_no_loss_is_shown_against_a_run_that_would_have_overflowed(cli, store, oversize, own, listed, shown):
    owner = {"conversation": A, "root": A, "at": time.time()}
    calls = [turn("1", raw_tokens=300, sent_tokens=200, **owner), turn("2", oversize=oversize, **owner)]
    store.commit([conversation(A, root=A), *calls, turn("3", purpose="summary", input_tokens=own, **owner)])
    assert (await cli.run("list")).stdout.split()[-2] == listed
    assert re.search(f"Saved +{shown}", (await cli.run("show", A)).stdout)
    assert (await cli.json("list"))[0]["net_saved_tokens"] == 100 - own
    assert f" {100 - own} " in (await cli.run("usage")).stdout
