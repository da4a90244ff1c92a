"""`foldline replay` reads every agent's log into the same steps, and says what each policy lost."""

import gzip
import json

import pytest

from foldline.formats.transcripts.reading import parse_transcript
from foldline.replay.retention import Judge, Retention
from tests.support import items
from tests.support.proxies import run_foldline
from tests.support.responses import Item

USE = {"type": "tool_use", "id": "c1", "name": "shell", "input": {"command": "ls"}}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "a.py"}]}
MESSAGES = [
    {"role": "user", "content": "List."},
    {"role": "assistant", "content": [{"type": "text", "text": "Looking."}, USE]},
    {"role": "user", "content": [RESULT]},
    {"role": "assistant", "content": "One file."},
]
CALL = {"id": "c1", "type": "function", "function": {"name": "shell", "arguments": '{"command": "ls"}'}}
CHAT = [
    MESSAGES[0],
    {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "a.py"},
    MESSAGES[3],
]


def line(uuid, role, content, **extra):
    return {"type": role, "uuid": uuid, "message": {"role": role, "content": content, "model": "claude-x"}} | extra


CLAUDE_CODE = [
    {"type": "queue-operation", "operation": "dequeue"},
    line("1", "user", "List."),
    line("2", "assistant", [{"type": "text", "text": "Looking."}]),
    line("3", "assistant", [USE]),
    line("s", "user", "A subagent's task.", isSidechain=True),
    line("4", "user", [RESULT]),
    line("4", "user", [RESULT]),
    {"type": "system", "subtype": "compact_boundary"},
    line("5", "user", "This session is being continued.", isCompactSummary=True),
    {"type": "assistant", "message": {"role": "assistant", "model": "<synthetic>", "content": "API Error"}},
    line("6", "assistant", [{"type": "text", "text": "One file."}]),
]
CODEX_CALL = items.function_call("shell", command="ls")
EARLY_ROLLOUT = [
    {"id": "0199", "timestamp": "2025-09-02T10:00:00Z", "instructions": None, "git": {}},
    {"record_type": "state"},
    items.user("List."),
    {"record_type": "state"},
    *(items.assistant("Looking."), CODEX_CALL, items.function_output(CODEX_CALL, "a.py"), items.assistant("One file.")),
]
SAVED = {
    "chat body": [{"model": "m", "messages": CHAT}],
    "chat list": [CHAT],
    "messages body": [{"model": "m", "system": "Be brief.", "messages": MESSAGES}],
    "messages lines": MESSAGES,
    "claude code": CLAUDE_CODE,
    "early rollout": EARLY_ROLLOUT,
}


@pytest.mark.parametrize("name", SAVED)
def test_every_log_gives_the_same_history(name):
    transcript = parse_transcript("\r\n".join(map(json.dumps, SAVED[name])).encode("utf-8-sig"))
    assert [item.readable(str) for item in transcript.items] == [
        "List.",
        "Looking.",
        "command: ls",
        "a.py",
        "One file.",
    ]
    assert list(transcript.steps()) == [(1, 3), (4, 5)]


def test_the_judge_counts_what_a_request_lacks():
    old_line, answer = "return total_amount * tax_rate", "The rounding happens in the tax module."
    edit = items.function_call("edit", path="src/tax.py", old_string=old_line, new_string="pass")
    history = [
        items.user("Fix the tax."),
        *items.tool_step(old_line, "cat src/tax.py", reasoned=False),
        *(items.assistant(answer), items.user("Go on."), edit),
    ]
    judge, whole, bare = Judge(list(map(Item.of, history))), Retention(), Retention()
    judge.add(whole, items.text_of(history[:5]), 5, 6)
    judge.add(bare, "Go on. src/tax.py", 5, 6)
    assert whole == Retention(names=3, edits=1, answer_lines=1, user_messages=2)
    assert bare == Retention(3, 2, 1, 1, 1, 1, 2, 1)


async def test_steps_that_fail_show_no_saving(tmp_path):
    path = tmp_path / "huge.json.gz"
    path.write_bytes(gzip.compress(json.dumps({"instructions": items.filler(900), "input": items.history(3)}).encode()))
    finished = await run_foldline("replay", path, "--policy", "default", "--window", 500)
    [row] = [row.split() for row in finished.stdout.splitlines() if row.strip().startswith("default")]
    assert row[1] == "4" and row[-1].startswith("$")
