"""Real agents that prune or compact their own histories. Put them on PATH and set FOLDLINE_TEST_AGENTS=1."""

import asyncio
import re
from dataclasses import replace
from itertools import count

import pytest

from foldline.engine.finder import Finder
from tests.behaviour.helpers import conversations, policy
from tests.clients.agents import OPT_IN, environment
from tests.support import items
from tests.support.programs import need
from tests.support.proxies import end, run_program

pytestmark = [pytest.mark.opt_in("FOLDLINE_TEST_AGENTS"), pytest.mark.timeout(400)]
OPENCODE = ".config/opencode/opencode.json"


def prepare(real, upstream, running, home, parts, a_turn):
    """The model reads `a_turn` parts for each thing that the user says. Returns the agent's environment."""
    for part in range(parts):
        (home / f"part-{part}.txt").write_text(items.filler(5_000, part))
    moves = map(real.read, range(parts))
    steps = count(1)

    def model(call):
        if not call.tool_names:
            return "A title, or a summary."
        move = next(moves, None) if next(steps) % (a_turn + 1) else None
        return [items.reasoning(), move] if move else "Read."

    upstream.script = model
    return environment(home, upstream) | {"OPENAI_BASE_URL": running.url}


def with_settings(name, file, **settings):
    real = OPT_IN[name]
    return replace(real, files={file: real.files[file] | settings})


async def test_opencode_with_prune_stays_one_conversation(upstream, proxy, tmp_path, monkeypatch):
    histories, find = [], Finder.find

    async def watched(*arguments):  # what the agent clears is long folded, so the upstream never sees that
        histories.append((found := await find(*arguments)).history)
        return found

    monkeypatch.setattr(Finder, "find", watched)
    program, running = need("opencode", "see docs/recipes.md"), await proxy(60_000)
    real = with_settings("opencode", OPENCODE, compaction={"prune": True})
    real.write_files(tmp_path, upstream)
    env = prepare(real, upstream, running, tmp_path, parts=27, a_turn=3)
    command = [program, "serve", "--hostname", "127.0.0.1", "--port", "0"]
    server = await asyncio.create_subprocess_exec(*command, env=env, cwd=tmp_path, stdout=asyncio.subprocess.PIPE)
    try:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", (await server.stdout.readuntil()).decode())):
            pass
        for turn in range(9):
            options = ["--attach", address[0], "-m", "openai/gpt-5.5", *["-c"] * bool(turn)]
            finished = await run_program(program, "run", *options, f"Read on, {turn}.", env=env, cwd=tmp_path)
            assert finished.code == 0, finished.stderr
    finally:
        await end(server)
    title, main = sorted(await conversations(running), key=lambda each: each.turns)
    assert (title.turns, main.turns, upstream.refusals) == (1, 36, [])
    assert main.compactions >= 2
    assert sum(b"content cleared" in item.raw for item in histories[-1].items) >= 4


@pytest.mark.parametrize("name", ["opencode", "pi"])
async def test_an_agent_that_compacts_itself_stays_under_the_policy(upstream, proxy, tmp_path, name):
    program = need(name, "see docs/recipes.md")
    rules = policy("locked = true", 'pinned_rules = ["Never push to main."]')
    running = await proxy(200_000, rules)
    if name == "opencode":
        limit = {"limit": {"context": 54_000, "input": 50_000, "output": 4_000}}
        real = with_settings(name, OPENCODE, provider={"openai": {"models": {"gpt-5.5": limit}}})
    else:
        provider = {"baseUrl": running.url, "modelOverrides": {"gpt-5.5": {"contextWindow": 60_000}}}
        real = with_settings(name, ".pi/agent/models.json", providers={"openai": provider})
    real.write_files(tmp_path, upstream)
    env = prepare(real, upstream, running, tmp_path, parts=20, a_turn=20)
    await run_program(program, *real.arguments(upstream), env=env, cwd=tmp_path)

    found = [each for each in await conversations(running) if each.turns > 1]
    assert all(b"Never push to main." in call.raw for call in upstream.turns)
    assert [each.parent for each in found] == ["", found[0].id], "it compacts itself once, and then Foldline is first"
    assert found[1].compactions
