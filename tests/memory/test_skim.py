"""A very long run of items is skimmed, and loses only what is too old to be shown."""

import random

import pytest

from foldline.context.memory import skim, update
from foldline.context.memory.state import State
from tests.memory.histories import random_history, remember, run, said, section, tool

FILLER = [item for n in range(2 * skim.CLOSELY_READ + 1) for item in run(f"cat part{n}.py", "x = 1")]
LASTING = [
    run("echo a > notes.txt"),
    run("cd src\nrm old.py"),
    run("sed -i s/a/b/ cart.py"),
    run("git mv a.py b.py && cp b.py c.py; touch d.py | tee e.py"),
    run("apply_patch <<EOF\n*** Add File: new.py\n+a\nEOF"),
    run("cat AGENTS.md", "Use tabs. " * 40),
    run("pwd", "/srv/app"),
    run("make", "Process running with session ID 7", None),
    tool("terminal", {"command": "make"}, {"output": "", "sessionId": 8}),
    run("make deploy", "The user rejected this command. Reason: " + "not on Fridays " * 300, None),
    tool("terminal", {"command": "ls", "workdir": "/srv/other"}, "a.py"),
    tool("terminal", {"command": "ls", "task_progress": "- [x] read\n- [ ] mend"}, "a.py"),
    tool("editor", {"command": "create", "filename": "made.py", "file_text": "a"}, "ok"),
    tool("refund", {"order_id": "W123"}, "refunded"),
]


def closely_read(items):
    state = State()
    for item in items:
        update.record(state, item, str)
    return state


def lasting(state):
    names = ("clock", "folder", "plan", "decisions", "changed", "actions", "lookups", "statements", "documents", "jobs")
    return {name: getattr(state, name) for name in names}


@pytest.mark.parametrize("step", LASTING)
def test_an_old_call_with_a_lasting_effect_is_read(step):
    assert lasting(closely_read(step)) | {"clock": 0} != lasting(State())
    assert lasting(remember(step, FILLER).state) == lasting(closely_read(step + FILLER))


@pytest.mark.parametrize("seed", range(4))
def test_skimming_changes_nothing_that_lasts(seed):
    steps = [*LASTING, *(random_history(seed * 100 + n, 5) for n in range(20))]
    random.Random(seed).shuffle(steps)
    items = [item for step in [said("<cwd>/srv/app</cwd>"), *steps, FILLER] for item in step]
    assert lasting(remember(items).state) == lasting(closely_read(items))


def test_an_error_that_a_skimmed_command_mended_is_not_listed():
    failed, passed = run("pytest 2>&1", "E   KeyError: 'sku'", 1), run("pytest", "1 passed")
    assert "KeyError" in section("Unresolved errors", failed)
    state = remember(failed, passed, FILLER).state
    assert (state.failures, state.commands) == ({}, {})


def test_old_commands_that_only_look_are_not_parsed():
    seen = []
    remember(FILLER, redact=lambda text: seen.append(text) or text)
    assert "cat part0.py" not in seen
    assert f"cat part{2 * skim.CLOSELY_READ}.py" in seen
