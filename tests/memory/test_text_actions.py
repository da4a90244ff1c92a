"""Agents that act in plain text: their observations are not the user's words, and their commands are remembered."""

import pytest

from foldline.context.user_messages import Voice, sort_messages
from tests.memory.histories import said, section, written

FAILED = "FAILED tests/test_tax.py::test_rate - KeyError: 'DE'"
LISTED = [{"id": "c1", "type": "function", "function": {"name": "bash", "arguments": {"command": "pytest"}}}]
AGENTS = {
    "mini-swe-agent": (
        "THOUGHT: test it.\n\n```mswea_bash_command\npytest\n```",
        f"<returncode>1</returncode>\n<output>\n{FAILED}\n</output>",
    ),
    "mini-swe-agent with JSON": ("```bash\npytest\n```", f'{{\n  "returncode": 1,\n  "output": "{FAILED}"\n}}'),
    "smolagents": (f"Calling tools:\n{LISTED}", f"Observation:\n{FAILED}"),
    "aider": ("Run the tests.", f"I ran this command:\n\npytest\n\nAnd got this output:\n\n{FAILED}"),
    "Cline": (
        "<execute_command>\n<command>pytest</command>\n</execute_command>",
        f"[execute_command for 'pytest'] Result:\n{FAILED}",
    ),
    "ReAct": ('Action: bash\nAction Input: {"command": "pytest"}', f"Observation: {FAILED}"),
}


def typed(*steps):
    return [item.text for item in sort_messages([item for step in steps for item in step], ()).of(Voice.USER)]


@pytest.mark.parametrize(("action", "observation"), AGENTS.values(), ids=AGENTS)
def test_an_observation_is_a_result(action, observation):
    steps = said("Fix the tax."), said(action, "assistant"), said(observation)
    assert typed(*steps) == ["Fix the tax."]
    errors = section("Unresolved errors", *steps)
    assert errors.startswith("- pytest → ") and FAILED in errors


@pytest.mark.parametrize(("last", "answer"), [("Done.", "Done."), ("Ok.", "```bash\nmake\n```")])
def test_the_answer_is_the_models_own_last_word(last, answer):
    action = said("```bash\nmake\n```", "assistant") + said("<returncode>0</returncode>")
    items = said("Build it.") + action + said(last, "assistant") + said("Thanks.")
    assert [item.text for item in sort_messages(items, ()).of(Voice.MODEL)] == [answer]


def test_a_person_may_open_with_the_same_word():
    words = "Observation: the button is blue."
    assert typed(said("Look."), said("What do you see?", "assistant"), said(words)) == ["Look.", words]


def test_a_new_task_after_an_observation_is_the_users():
    steps = said("<code>\nfinal_answer(4)\n</code>", "assistant"), said("Observation:\n4\nNew task:\nNow double it.")
    assert typed(*steps) == ["New task:\nNow double it."]


def test_files_are_followed_through_commands_and_edit_blocks():
    block = "tax.py\n```python\n<<<<<<< SEARCH\nRATE = 0.16\n=======\nRATE = 0.19\n>>>>>>> REPLACE\n```"
    steps = [
        said("```bash\ncat tax.py\n```", "assistant"),
        said("<returncode>0</returncode>\n<output>\nimport decimal\nRATE = 0.16\n</output>"),
        said(block, "assistant"),
        said("I committed the changes with git hash 4be90c1 & commit msg: Raise the rate"),
    ]
    assert written(*steps, in_hand=500) == "=== tax.py\n@@ line 1\nimport decimal\nRATE = 0.19"
    assert section("Files changed", *steps) == "- tax.py"
