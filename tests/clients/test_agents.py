"""Real agents under `foldline run`. Their own settings name the fake, so one that missed the proxy would overflow.

Claude Code and mini-swe-agent always run. For the rest, put them on PATH and set FOLDLINE_TEST_AGENTS=1.
"""

import re
from itertools import count

import pytest

from tests.behaviour.helpers import MARK, RECALL, recall_call, recalled
from tests.clients.agents import ANSWER, IN_CI, OPT_IN, TASK, claude, environment
from tests.support import items
from tests.support.programs import need
from tests.support.proxies import FOLDLINE, run_program

OPTED_IN = pytest.mark.opt_in("FOLDLINE_TEST_AGENTS")
PARTS, PART_TOKENS = 18, 2000


@pytest.fixture
def work(tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    for part in range(PARTS):
        (folder / f"part-{part}.txt").write_text(f"Part {part} begins.\n{items.filler(PART_TOKENS, part)}")
    return folder


def check(finished, upstream, steps, path, hidden=0):
    assert finished.code == 0, finished.stdout[-2000:] + finished.stderr[-3000:]
    assert upstream.refusals == []
    assert {step.path for step in steps} == {f"/v1/{path}"}
    assert {call.key for call in upstream.calls} == {"sk-test"}
    assert all(TASK in step.text for step in steps)
    assert steps[0].tokens + PARTS * PART_TOKENS > upstream.window, "the work must not fit in one window"
    account = finished.stderr.splitlines()[-1]
    assert re.search(rf"foldline: {len(upstream.turns) - hidden} requests, .*; [1-9]\d* compactions?, ", account)


@pytest.mark.parametrize(
    "real",
    [pytest.param(real, id=name, marks=[] if name in IN_CI else OPTED_IN) for name, real in (IN_CI | OPT_IN).items()],
)
async def test_an_agent_finishes_past_the_window(real, upstream, work, tmp_path):
    program, steps, numbers = need(real.program, "see docs/recipes.md"), [], count()
    recalls = []

    def model(call):
        if not (call.tool_names or isinstance(real.read(0), str)):
            return "A title"
        if RECALL in call.callable_tools and not recalls:
            recalls.append(call)
            return [items.reasoning(), recall_call("Part 1 begins")]
        steps.append(call)
        move = real.read(part) if (part := next(numbers)) < PARTS else real.finish
        return move if isinstance(move, str) else [items.reasoning(), move]

    upstream.script, upstream.window = model, real.window
    real.write_files(tmp_path, upstream)
    before = {name: (tmp_path / name).read_text() for name in real.files}
    command = [FOLDLINE, "run", "--window", real.window, "--", program, *real.arguments(upstream)]
    finished = await run_program(*command, env=environment(tmp_path, upstream), cwd=work)
    check(finished, upstream, steps, real.path, len(recalls))
    assert not steps[0].tool_names or any("Part 1 begins." in text for step in steps for text in recalled(step))
    assert len(steps) == PARTS + 1
    assert all(f"Part {part} begins." in step.text for part, step in enumerate(steps[1:]))
    for name, text in before.items():  # an agent may tidy its own settings, but no other address may get there
        assert {*re.findall(r"127\.0\.0\.1:\d+", (tmp_path / name).read_text())} == {
            *re.findall(r"127\.0\.0\.1:\d+", text)
        }


@OPTED_IN
@pytest.mark.parametrize(("name", "steps"), [("claude-sonnet-4-6", 8), ("claude-opus-5-6", 17)])
async def test_with_no_window_foldline_acts_before_claude_code_compacts(name, steps, upstream, work, tmp_path):
    real, program = claude(name), need("claude", "see docs/recipes.md")
    upstream.windows = {name: 1_000_000}
    for part in range(PARTS):
        (work / f"part-{part}.txt").write_text(f"Part {part} begins.\n{items.filler(6000, part)}")
    upstream.queue(
        *([items.reasoning(), *(real.read((step + at) % PARTS) for at in range(4))] for step in range(steps))
    )
    upstream.script = lambda call: ANSWER
    for more in ([], ["--continue"]):
        command = [FOLDLINE, "run", "--", program, *real.arguments(upstream), *more]
        finished = await run_program(*command, env=environment(tmp_path, upstream), cwd=work)
        assert (finished.code, finished.stdout.strip()) == (0, ANSWER), finished.stderr
    assert (upstream.refusals, len(upstream.turns)) == ([], steps + 2)
    assert MARK in upstream.turns[-1].text
    assert not any("compact_boundary" in path.read_text() for path in tmp_path.glob(".claude/projects/*/*.jsonl"))


@OPTED_IN
async def test_aider_finishes_past_the_window(upstream, work, tmp_path):
    """It has no tools: each line of its input is a turn, and the model's long answers fill the window."""
    program = need("aider", "see docs/recipes.md")
    upstream.window = 16_000
    upstream.script = lambda call: f"Answer {len(upstream.turns)}.\n{items.filler(PART_TOKENS, len(upstream.turns))}"
    (work / "turns").write_text("\n".join([TASK, *(f"Tell me about part {part}." for part in range(PARTS))]) + "\n")
    (work / ".aider.conf.yml").write_text(f"openai-api-base: {upstream.url}\n")
    (prices := tmp_path / ".aider/caches/model_prices_and_context_window.json").parent.mkdir(parents=True)
    prices.write_text('{"gpt-4.1": {"litellm_provider": "openai", "max_input_tokens": 1000000}}')  # or it fetches one
    env = environment(tmp_path, upstream)
    del env["OPENAI_BASE_URL"]
    quiet = ["check-update", "show-release-notes", "show-model-warnings", "detect-urls", "git", "pretty", "fancy-input"]
    options = ["--model", "openai/gpt-4.1", "--analytics-disable", "--yes-always", *(f"--no-{name}" for name in quiet)]
    command = [FOLDLINE, "run", "--window", upstream.window, "--", program, *options]
    finished = await run_program("sh", "-c", 'exec "$@" <turns', "sh", *command, env=env, cwd=work)
    check(finished, upstream, upstream.turns, "chat/completions")
    assert f"Answer {PARTS + 1}." in finished.stdout
    assert all(f"about part {part}." in turn.text for part, turn in enumerate(upstream.turns[1:]))
