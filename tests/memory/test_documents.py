"""What governs the work stays whole, or the model is told to load it again."""

import pytest

from foldline.context.memory import Memory
from tests.memory.histories import edit, remember, run, said, tool, written

STEPS = [f"{number}. Move the handler of route {number} into its own module, and test it." for number in range(1, 16)]
TEXT = "\n".join(STEPS)
WORK = [run(f"make part{number}") for number in range(80)]


@pytest.mark.parametrize(
    ("step", "title"),
    [
        (tool("ExitPlanMode", {"plan": TEXT}, "User has approved your plan."), "The plan that the user approved"),
        (said(f"<proposed_plan>\n{TEXT}\n</proposed_plan>", "assistant"), "The plan that you last proposed"),
        (tool("skill", {"name": "routes"}, TEXT), "Skill loaded by skill(name=routes)"),
        (run("cat skills/routes/SKILL.md", TEXT), "Instructions in skills/routes/SKILL.md"),
        (tool("get_next_task", {}, TEXT), "Task returned by get_next_task()"),
        (tool("ask_user", {"question": "What next?"}, TEXT), "The user's reply to: What next?"),
    ],
)
def test_it_stays_whole(step, title):
    assert written(step, *WORK, plan=2_000) == f"=== {title}\n{TEXT}"


def test_a_plan_that_was_refused_does_not_govern():
    assert written(tool("ExitPlanMode", {"plan": TEXT}, "The user doesn't want to proceed."), plan=2_000) == ""


@pytest.mark.parametrize("later", [[], edit("AGENTS.md")])
def test_what_does_not_fit_or_has_changed_is_to_be_loaded_again(later):
    text = written(run("cat AGENTS.md", TEXT), later, plan=2_000 if later else 100)
    assert text == "=== Instructions in AGENTS.md: left out. Load it again before you rely on it."


LIST = "- [x] Write the lexer\n- [ ] Write the parser"


@pytest.mark.parametrize(
    "step",
    [
        said(f"My list:\n{LIST}", "assistant"),
        tool("update_todo_list", {"todos": LIST}, "Updated."),
        tool("read_file", {"path": "a.py", "task_progress": LIST}, "pass"),
    ],
)
def test_a_to_do_list_in_markdown_is_the_plan_and_is_listed_once(step):
    text = written(step, *WORK, plan=500, baseline=500)
    assert "- [completed] Write the lexer\n- [pending] Write the parser" in text
    assert text.count("Write the parser") == 1


def test_the_memory_of_version_one_still_loads():
    stored = b'{"version": 1, "changed": {"cart.py": "edited"}, "names": {"add_item": [1.0, 2, true, "", false]}}'
    assert Memory.load(stored).state.changed == remember(edit("cart.py")).state.changed
