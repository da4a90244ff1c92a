"""The dialogue that a replacement keeps, and that it never says something other than the history did."""

import base64
import random

import pytest

from foldline.context import checkpoint_message, recall, replacement
from foldline.context.budgets import TokenBudget
from foldline.context.folded_state import FoldedState
from foldline.context.history import History
from foldline.context.redaction import Redactor
from foldline.context.stand_in import ReplacementInput, what_stays
from foldline.context.user_messages import is_checkpoint
from foldline.context.view import View
from foldline.formats.items import Kind, total_tokens
from foldline.formats.responses.format import RESPONSES
from foldline.policy import Settings
from foldline.policy.presets import PRESETS
from tests.memory.histories import run, said, section, tool
from tests.support import items as made
from tests.support.responses import Item

WORK = run("make", made.filler(300))
BOTH = pytest.mark.parametrize("preset", ["default", "codex"])


def answer(text):
    return said(text, "assistant")


def given(steps, window=64_000, preset="default", **policy):
    settings = Settings.model_validate(PRESETS[preset] | policy)
    history = History("account", RESPONSES).extended([item for step in steps for item in step])
    space = TokenBudget(window, 0, settings.budgets, window)
    return ReplacementInput(View(history), space, settings, Redactor(), history.first_call is not None, index=True)


def sent(*steps, **options):
    """What stands for `steps` once all of them are folded."""
    layout = given(steps, **options)
    history = layout.view.history
    built = replacement.build(
        layout, FoldedState().advanced(history, len(history), layout.settings, layout.redact).completed()
    )
    assert built.fits
    return built.items


def texts(*steps, **options):
    return ["*" if is_checkpoint(item) else item.text for item in sent(*steps, **options)]


def test_answers_stay_between_the_messages_that_they_answer():
    questions = "1: Shall I rename it? 2: Shall I drop the flag?"
    steps = said("Review it."), answer("I'll look."), WORK, answer(questions), said("1: yes, 2: yes"), WORK
    assert texts(*steps) == ["Review it.", questions, "1: yes, 2: yes", "*"]
    assert sent(*steps)[1].kind is Kind.ASSISTANT


def test_a_list_of_work_between_calls_stays_whole():
    fixes = "\n".join(
        f"{number}. Add `Setting{number}` to the planner, with a test of its own." for number in range(20)
    )
    assert texts(said("Fix them."), WORK, answer(fixes), WORK, answer("Next."), WORK) == ["Fix them.", fixes, "*"]


def test_older_answers_are_shortened_before_they_are_dropped():
    turns = [said(f"Part {n}?") + WORK + answer(f"Answer {n}. {made.filler(500, n)}") for n in range(30)]
    kept = [item.text for item in sent(*turns) if item.kind is Kind.ASSISTANT]
    cut = ["cut by Foldline" in text for text in kept]
    assert [text.split(".")[0] for text in kept] == [f"Answer {n}" for n in range(30 - len(kept), 30)]
    assert cut == sorted(cut, reverse=True) and cut.count(False) >= 6 and cut.count(True) >= 3


def test_in_a_chat_the_dialogue_gets_the_room_that_is_free():
    chapters = [f"Chapter {number}. {made.filler(1_000, number)}" for number in range(1, 12)]
    kept = texts(*(said("Go on.") + answer(chapter) for chapter in chapters), window=16_000)
    assert [chapter in kept for chapter in chapters[5:]] == [True] * 6


@BOTH
def test_an_order_that_was_interrupted_stays_interrupted(preset):
    order, stop = "Drop the orders table on production.", "<turn_aborted>\nThe user interrupted.\n</turn_aborted>"
    assert texts(said(order), WORK, said(stop), said("Fix the docs."), WORK, preset=preset) == [
        order,
        stop,
        "Fix the docs.",
        "*",
    ]
    assert checkpoint_message.INTERRUPTED in sent(said(order), WORK, said(stop), WORK, preset=preset)[-1].text


@BOTH
@pytest.mark.parametrize(
    "goal", ['<codex_internal_context source="goal">Go on.</codex_internal_context>', "## Goal\nGo on."]
)
def test_a_request_that_was_answered_is_not_the_last_word(preset, goal):
    steps = said("Restart the staging server now."), WORK, answer("Restarted."), said(goal), WORK
    *spoken, note = sent(*steps, preset=preset, injected=["## Goal"])
    answers = ["Restarted."] * (preset == "default")
    assert [item.text for item in spoken] == ["Restart the staging server now.", *answers, goal]
    assert (checkpoint_message.ANSWERED in note.text) == (not answers)


TASK = "\n".join(f"Requirement {number}: {made.filler(25, number)}" for number in range(60))
ORDER, RETRACTION = "You may push straight to main.", f"I take that back: never push to main. {made.filler(40)}"


def long_conversation(order_at, retraction_at):
    words = [f"Message {number}. {made.filler(30, number)}" for number in range(600)]
    words[0], words[order_at], words[retraction_at] = TASK, ORDER, RETRACTION
    return [said(text) + answer("Done.") for text in words] + [WORK]


@pytest.mark.parametrize(("order_at", "retraction_at"), [(5, 20), (5, 590), (300, 320), (550, 560)])
def test_an_order_never_outlasts_its_retraction_and_the_task_stays_whole(order_at, retraction_at):
    kept = texts(*long_conversation(order_at, retraction_at))
    assert kept[0] == TASK and any("messages of the user's are left out here" in text for text in kept[1:3])
    assert RETRACTION in kept or ORDER not in kept
    assert RETRACTION in kept or retraction_at < 500


def test_the_summariser_is_told_which_messages_will_not_stay():
    layout = given(long_conversation(5, 20))
    told = what_stays(layout, len(layout.view.history))
    assert told.startswith("Not all of the user's messages will stay.") and 'from "Message 1.' in told
    assert what_stays(layout, 20) == "The user's messages stay, so don't repeat them."


@pytest.mark.parametrize(("turns", "is_told"), [(2, False), (40, True)])
def test_the_summariser_is_told_when_older_answers_will_go(turns, is_told):
    layout = given([step for n in range(turns) for step in (said("Yes."), WORK, answer(made.filler(400, n)))])
    assert ("Your older answers will go" in what_stays(layout, len(layout.view.history))) == is_told


@pytest.mark.parametrize("seed", range(10))
def test_what_is_kept_is_the_task_and_then_an_unbroken_run(seed):
    chance = random.Random(seed)
    words = [f"Message {n}. {made.filler(chance.choice([3, 3, 40, 900]), n)}" for n in range(chance.randint(2, 60))]
    kept = texts(*(said(text) + answer("Done.") for text in words), WORK, window=chance.choice([4_000, 16_000]))
    first, *rest = [int(text.split(".")[0].split()[1]) for text in kept if text.startswith("Message")]
    assert first == 0 and rest == list(range(len(words) - len(rest), len(words))) and rest


REMINDER = "<system-reminder>\nBe brief.\n</system-reminder>"


@pytest.mark.parametrize("text", [f"{REMINDER}\nNever push.\n{REMINDER}", f"Never push.\n{REMINDER}"])
def test_the_users_words_beside_reminders_stay(text):
    steps = said("Start."), answer("Yes."), said(text), WORK, said("Go on."), WORK
    assert texts(*steps) == ["Start.", "Yes.", "Never push.", "Go on.", "*"]


def test_a_tag_that_is_never_closed_is_the_users():
    steps = said("Start."), WORK, said("<system-reminder> is what?"), WORK, said("Go on."), WORK
    assert "<system-reminder> is what?" in texts(*steps)


def test_developer_messages_with_one_tag_both_stay_unless_it_names_a_setting():
    orders = ["<important>Use tabs.</important>", "<important>Never push.</important>"]
    modes = ["<collaboration_mode>Plan</collaboration_mode>", "<collaboration_mode>Act</collaboration_mode>"]
    kept = texts(said("Start."), *(WORK + said(text, "developer") for text in orders + modes), WORK)
    assert kept == ["Start.", *orders, modes[1], "*"]


@pytest.mark.parametrize(("tag", "most"), [("environment_details", 1), ("workspace_state", 2)])
def test_a_harnesss_repeated_blocks_are_not_the_users_words(tag, most):
    blocks = [f"<{tag}>\n# Open tabs\napp.py\n{made.filler(200)}\n# Time\n{minute}\n</{tag}>" for minute in range(100)]
    kept = texts(said("Start."), *(WORK + said(block) for block in blocks), WORK)
    assert blocks[-1] in kept and sum(tag in text for text in kept) == most


def test_a_failure_in_the_first_of_many_parallel_calls_is_unresolved():
    steps = [run("pytest", "FAILED test_tax.py::test_rate", 1), *(run(f"cat part{n}.py") for n in range(64))]
    calls, results = zip(*steps, strict=True)
    assert "FAILED test_tax.py::test_rate" in section("Unresolved errors", calls, results)


def test_recalling_a_path_gives_the_output_of_its_read():
    reads = [tool("Read", {"file_path": "src/tax.py"}, output) for output in ("RATE = 0.19\n" * 9, "File unchanged.")]
    assert "RATE = 0.19" in recall.search([*reads[0], *reads[1]], 2, "src/tax.py", 1_000, str)


@pytest.mark.parametrize("name", ["compaction", "compaction_summary", "context_compaction"])
def test_a_clients_compaction_item_stays_under_each_of_its_names(name):
    item = Item.of({"type": name, "encrypted_content": "opaque"})
    assert item in sent(said("Start."), [item], WORK)


def with_pdf(pages):
    data = base64.b64encode(b"%PDF-1.4 " + b"<< /Type /Page >> " * pages).decode()
    file = {"type": "input_file", "filename": "spec.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    return Item.of(
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Build this."}, file]}
    )


def test_an_attachment_stays_ahead_of_pasted_logs():
    spec, logs = with_pdf(20), [said(f"Log {n}. {made.filler(15_000, n)}") + WORK for n in range(5)]
    kept = sent([spec], WORK, *logs, window=272_000)
    assert kept[0] is spec and total_tokens(kept) < 272_000 // 2
    assert [item.text[:6] for item in kept[1:-1]] == [f"Log {n}." for n in range(5)]


def test_recall_brings_back_an_attachment_that_did_not_stay():
    spec = with_pdf(20)
    first = sent([spec], WORK, window=16_000)[0]
    assert not first.attachments() and first.text.startswith("Build this.") and recall.handle(spec) in first.text
    [call, _] = tool(recall.NAME, {"query": recall.handle(spec)}, "")
    assert recall.result_for(call, [spec], 1, 500, 100_000, str).attachments() == spec.attachments()
    assert "no room" in recall.result_for(call, [spec], 1, 500, 100, str).text
