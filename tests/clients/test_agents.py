"""Real agents under `foldline run`. Their own settings name the fake, so one that missed the proxy would overflow.

Claude Code and mini-swe-agent always run. For the rest, put them on PATH and set FOLDLINE_TEST_AGENTS=1.
"""

import re
from itertools import count

import pytest

from tests.clients.agents import IN_CI, OPT_IN, TASK, environment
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


def check(finished, upstream, steps, path):
    assert finished.code == 0, finished.stdout[-2000:] + finished.stderr[-3000:]
    assert upstream.refusals == []
    assert {step.path for step in steps} == {f"/v1/{path}"}
    assert {call.key for call in upstream.calls} == {"sk-test"}
    assert all(TASK in step.text for step in steps)
    assert steps[0].tokens + PARTS * PART_TOKENS > upstream.window, "the work must not fit in one window"
    account = finished.stderr.splitlines()[-1]
    print(account, [step.tokens for step in steps])
    assert re.search(rf"foldline: {len(upstream.turns)} requests, .*; [1-9]\d* compactions?, ", account)


@pytest.mark.parametrize(
    "real",
    [pytest.param(real, id=name, marks=[] if name in IN_CI else OPTED_IN) for name, real in (IN_CI | OPT_IN).items()],
)
async def test_an_agent_finishes_past_the_window(real, upstream, work, tmp_path):
    program, steps, numbers = need(real.program, "see docs/recipes.md"), [], count()

    def model(call):
        if not (call.tool_names or isinstance(real.read(0), str)):
            return "A title"
        steps.append(call)
        move = real.read(part) if (part := next(numbers)) < PARTS else real.finish
        return move if isinstance(move, str) else [items.reasoning(), move]

    upstream.script, upstream.window = model, real.window
    real.write_files(tmp_path, upstream)
    before = {name: (tmp_path / name).read_text() for name in real.files}
    command = [FOLDLINE, "run", "--window", real.window, "--", program, *real.arguments(upstream)]
    finished = await run_program(*command, env=environment(tmp_path, upstream), cwd=work)
    check(finished, upstream, steps, real.path)
    assert len(steps) == PARTS + 1
    assert all(f"Part {part} begins." in step.text for part, step in enumerate(steps[1:]))
    for name, text in before.items():  # an agent may tidy its own settings, but no other address may get there
        assert {*re.findall(r"127\.0\.0\.1:\d+", (tmp_path / name).read_text())} == {
            *re.findall(r"127\.0\.0\.1:\d+", text)
        }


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
