"""Reading saved conversations, and `foldline replay`."""

import json
import sys

import pytest

from foldline.formats.transcripts.reading import parse_transcript
from tests.support import items
from tests.support.codex import Codex
from tests.support.proxies import run_foldline

HISTORY = [*items.history(3, tokens=20, task="直してください。\u2028\ud83d"), items.assistant("Done.")]
BODY = {"model": "gpt-5.5", "instructions": "Be brief.", "tools": [items.SHELL], "input": HISTORY}


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def rollout(history):
    return [
        {"type": "session_meta", "payload": {"base_instructions": {"text": "Be brief."}}},
        {"type": "event_msg", "payload": {"type": "task_started", "model_context_window": 9000}},
        {"type": "turn_context", "payload": {"model": "gpt-5.5"}},
        *({"type": "response_item", "payload": item} for item in history),
        {"type": "compacted", "payload": {"replacement_history": history[:1]}},
    ]


FORMATS = {"body": json.dumps(BODY, indent=2), "list": json.dumps(HISTORY), "lines": lines(HISTORY)}
FORMATS["rollout"] = lines(rollout(HISTORY))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_steps_however_it_was_saved(name, encoding):
    transcript = parse_transcript(f"\n{FORMATS[name]}\n".replace("\n", "\r\n\r\n").encode(encoding))
    assert [item.value for item in transcript.items] == HISTORY
    assert list(transcript.steps()) == [(1, 3), (4, 6), (7, 9), (10, 11)]
    if name in ("body", "rollout"):
        assert (transcript.model, transcript.fields["instructions"]) == ("gpt-5.5", "Be brief.")
    assert transcript.window == (9000 if name == "rollout" else 0)


@pytest.mark.parametrize(
    ("saved", "steps"),
    [
        ({"input": "Hello."}, [(1, 1)]),
        (HISTORY[:4], [(1, 3), (4, 4)]),
        ([items.assistant("Welcome."), items.user("Hi."), items.assistant("Yes?")], [(2, 3)]),
    ],
)
def test_a_request_is_sent_for_unanswered_input_but_not_for_a_greeting(saved, steps):
    assert list(parse_transcript(json.dumps(saved).encode()).steps()) == steps


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "holds no conversation"),
        (b"[]", "holds no conversation"),
        (b'{"contents": [{"role": "user", "parts": []}]}', "holds no conversation"),
        (b'[{"role": "user", "content": "Hi."}, {"role": "model"}]', "item 2 has no known 'role'"),
        (b'{"messages": [{"text": "Hi."}]}', "message 1 has no known 'role'"),
        (b'{"type": "summary", "summary": "a"}\n{"type": "queue-operation"}', "unknown types, such as 'summary'"),
        (b'{"type": "session"}\n{"type": "message", "message": {"role": "user"}}', "a pi session"),
        (b"[1, 2]", "item 1 has no 'type' or 'role'"),
        (b'[{"id": "msg_1"}]', "item 1 only refers"),
        (b'{"input": "More.", "previous_response_id": "resp_1"}', "its history is upstream"),
        (b'{"role": "user", "content": "Hi."}\n{"role": "assi', "line 2, column 10"),
        (b'["caf\xe9"]', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_replayed_is_refused_with_its_cause(data, words):
    with pytest.raises(ValueError, match=words):
        parse_transcript(data)


@pytest.fixture
def long_transcript(tmp_path):
    path = tmp_path / "[bold]long.json"
    path.write_text(json.dumps(BODY | {"input": items.history(40, tokens=600)}))
    return path


async def replayed(*arguments):
    finished = await run_foldline("replay", *arguments, "--json")
    assert (finished.code, finished.stderr) == (0, "")
    return json.loads(finished.stdout)["transcripts"]


async def test_each_policy_is_billed_beside_no_proxy(long_transcript):
    prices = ["--input-price", 2, "--cached-price", 1, "--output-price", 0]
    [transcript] = await replayed(long_transcript, "--window", 8000, *prices)
    direct, *proxied = transcript["results"]
    assert [result["policy"] for result in proxied] == ["default", "economy", "codex"]
    assert direct["peak_tokens"] == items.input_tokens(json.loads(long_transcript.read_text()))
    assert direct["steps"] == 41 > direct["failed"] > 25
    for result in proxied:
        assert (result["steps"], result["failed"]) == (41, 0)
        assert result["peak_tokens"] <= 8000 and result["compactions"] >= 3
        assert (result["own_calls"] >= result["compactions"]) == (result["policy"] != "economy")
        assert result["cost"] == pytest.approx((2 * result["input_tokens"] - result["cached_tokens"]) / 1e6)
        assert result["retention"]["user_messages"] > 25 and not result["retention"]["user_messages_lost"]
    assert direct["input_tokens"] <= 41 * 8000, "nothing is billed that couldn't have been sent"


async def test_below_the_limit_the_proxy_changes_no_figure(long_transcript):
    [transcript] = await replayed(long_transcript, "--policy", "default")
    direct, proxied = transcript["results"]
    assert transcript["window"] == 922_000
    assert proxied == direct | {"policy": "default"}


async def test_hooks_and_quotas_never_fire(long_transcript, tmp_path):
    fired, policy = tmp_path / "fired", tmp_path / "strict.toml"
    command = json.dumps([sys.executable, "-c", f"open({str(fired)!r}, 'w')"])
    hook = f'[[defaults.hooks]]\nevent = "pre_compact"\ncommand = {command}\n'
    policy.write_text(f'[defaults]\nproducer = "remote_v1"\nquota.conversation = 1000\n{hook}')
    [transcript] = await replayed(long_transcript, "--policy", policy, "--window", 8000)
    result = transcript["results"][1]
    assert (result["failed"], fired.exists()) == (0, False)
    assert result["own_calls"] >= result["compactions"] >= 3


@pytest.mark.parametrize(
    ("model", "source", "rates"),
    [("claude-sonnet-4-5", "model", (3.75, 15)), ("a-local-model", "example", (1.25, 10))],
)
async def test_a_transcript_is_billed_at_its_models_prices_or_said_to_have_none(tmp_path, model, source, rates):
    body = {"model": model, "input": [items.user("Say hello."), items.assistant("Hello.")]}
    (tmp_path / "body.json").write_text(json.dumps(body))
    [transcript] = await replayed(tmp_path / "body.json", "--policy", "economy")
    assert transcript["prices"]["source"] == source
    for result in transcript["results"]:
        by_hand = (rates[0] * result["input_tokens"] + rates[1] * result["output_tokens"]) / 1e6
        assert 0 < result["cost"] == pytest.approx(by_hand, abs=1e-6)


async def test_the_table_names_each_file_and_adds_them_up(long_transcript):
    finished = await run_foldline("replay", long_transcript, long_transcript, "--policy", "economy", "--window", 8000)
    assert f"{long_transcript}: 41 steps, window 8,000" in finished.stdout
    rows = [line.split() for line in finished.stdout.splitlines() if line.strip().startswith("economy")]
    first, second, total = (int(row[2]) for row in rows if any("$" in cell for cell in row))
    assert first == second == total / 2 > 0
    assert all("$" in row[-1] for row in rows[::2]), "no saving is claimed against requests that overflow"


@pytest.mark.parametrize(("name", "words"), [("missing.json", "No such file"), ("notes.txt", "is not valid JSON")])
async def test_a_bad_file_is_one_line(tmp_path, name, words):
    (tmp_path / "notes.txt").write_text("Remember the milk.")
    finished = await run_foldline("replay", tmp_path / name)
    [line] = finished.stderr.splitlines()
    assert finished.code != 0 and name in line and words in line


async def test_a_rollout_written_by_the_real_codex_has_the_steps_that_it_took(upstream, tmp_path):
    codex = Codex(tmp_path, upstream.url)
    upstream.queue(
        *([items.reasoning(), items.function_call("exec_command", cmd="pwd", login=False)] for _ in range(3))
    )
    await codex.run("Where are we?")
    [transcript] = await replayed(*codex.rollouts, "--policy", "economy")
    direct = transcript["results"][0]
    assert (transcript["model"], direct["steps"]) == ("gpt-5.5", len(upstream.turns))
    last = upstream.turns[-1]  # a rollout doesn't record the tools
    assert direct["peak_tokens"] == pytest.approx(items.input_tokens({"input": last.items}), rel=0.02)
