"""A very long run of items is skimmed, and loses only what is too old to be shown."""

import json
import random

import pytest

from foldline.context.memory import skim, update
from foldline.context.memory.state import State
from foldline.formats.registry import FORMATS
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
    tool("create_service", {"name": "web", "arguments": {"command": "nginx"}}, "created"),
    tool("create_service", {"name": "web", "command": ""}, "created"),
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


@pytest.mark.parametrize("verb", ["rejected", "denied", "declined", "refused", "cancelled", "aborted", "interrupted"])
@pytest.mark.parametrize("form", ["User {}", "The user has {} the call", "exec {} by user", "Command {} by the user"])
def test_every_refusal_that_close_reading_knows_is_read(verb, form):
    step = run("make deploy", form.format(verb), None)
    assert remember(step, FILLER).state.decisions == closely_read(step).decisions
    assert closely_read(step).decisions or verb in ("refused", "aborted", "interrupted")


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


def exchange(name, tool_name, arguments, output, call_id="c"):
    """A call and its result, in the format of that name."""
    function = {"name": tool_name, "arguments": json.dumps(arguments)}
    values = {
        "responses": [
            {"type": "function_call", "call_id": call_id, **function},
            {"type": "function_call_output", "output": output, "call_id": call_id},
        ],
        "chat": [
            {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
            {"role": "tool", "content": output, "tool_call_id": call_id},
        ],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": call_id, "name": tool_name, "input": arguments}],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": output, "tool_use_id": call_id}]},
        ],
    }[name]
    return [item for value in values for item in FORMATS[name].split(json.dumps(value).encode(), value)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_command_is_passed_over_in_every_format(name):
    seen = []
    step = exchange(name, "terminal", {"description": "Look", "command": "ls old"}, "a.py")
    remember(step, FILLER, redact=lambda text: seen.append(text) or text)
    assert "ls old" not in seen


@pytest.mark.parametrize("name", FORMATS)
def test_a_finished_step_that_quotes_a_command_does_not_stay_open(name):
    def to_do(status):
        todos = [{"content": 'Set "command": "npx" in the config', "status": status}]
        return exchange(name, "TodoWrite", {"todos": todos}, "ok", status)

    [step] = remember(to_do("in_progress"), to_do("completed"), FILLER).state.plan.values()
    assert step.status == "completed"


@pytest.mark.parametrize("name", FORMATS)
def test_a_refusal_that_ends_with_the_user_is_kept(name):
    step = exchange(name, "terminal", {"command": "make deploy"}, "exec command rejected by user")
    assert remember(step, FILLER).state.decisions == {"make deploy": "refused"}


def test_a_call_is_judged_by_its_own_result_where_ids_repeat():
    refused = exchange("chat", "terminal", {"command": "make deploy"}, "The user rejected this command.")
    later = exchange("chat", "terminal", {"command": "ls"}, "a.py")
    assert remember(refused, later, FILLER).state.decisions == {"make deploy": "refused"}


def test_words_before_a_skimmed_call_are_not_taken_for_an_action():
    proposed = said("Next I could run:\n```bash\nrm notes.txt\n```", "assistant")
    items = proposed + run("ls") + said("<returncode>0</returncode>\n<output>\n</output>") + FILLER
    assert lasting(remember(items).state) == lasting(closely_read(items))
