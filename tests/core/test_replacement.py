"""What the model is sent after a fold at the bar.

In what is expected, a number is the position of an item that is sent unchanged, `*` is the checkpoint message, and
`~` is an item that was shortened, or an answer that was parted from its reasoning.
"""

import pytest

from foldline.context import replacement, user_messages
from foldline.context.folded_state import FoldedState
from foldline.context.notes import ProducerOutput
from foldline.context.redaction import Redactor
from foldline.context.stand_in import ReplacementInput
from foldline.formats.items import total_tokens
from foldline.policy import Settings
from tests.core.notation import room, view_of
from tests.support.items import check_rewrite

LIMIT, SUMMARY = 8_000, "The parser is done; the tests are next."


def rewritten(text, secrets=()):
    view, settings, redact = view_of(text), Settings(), Redactor(secrets=secrets)
    pending = FoldedState().advanced(view.history, text.split().index("|"), settings, redact)
    given = ReplacementInput(view, room(LIMIT), settings, redact, recall=True, index=True)
    made = replacement.build(given, pending.completed(ProducerOutput("summary", SUMMARY)))
    return made, made.items + view.history.items[made.cursor :], view.history.items


def written(sent, raw):
    words = {item.raw: str(at) for at, item in enumerate(raw)}
    return " ".join(words.get(item.raw, "*" if user_messages.is_checkpoint(item) else "~") for item in sent)


CASES = {
    "the task, the checkpoint, the recent steps": ("U c1 r1:6000 | c2 r2:300", "0 * 3 4"),
    "the dialogue, in order": ("U A U c1 r1:6000 A | U", "0 ~ 2 ~ * 6"),
    "reasoning stays with its call": ("U T c1 r1:6000 | T c2 r2:300", "0 * 4 5 6"),
    "older steps are folded to make room": ("U c1 r1:500 | c2 r2:5000 c3 r3:4000", "0 * 5 6"),
    "a step larger than the window is cut": ("U c1 r1:500 | c2 r2:20000", "0 * 3 ~"),
    "unanswered input is never cut": ("U c1 r1:500 | c2 r2:5000 U:5000", "0 * 3 ~ 5"),
    "a result is cut before the task is": ("U:300 c1 r1:500 | c2 r2:5000 U:4000", "0 * 3 ~ 5"),
}


@pytest.mark.parametrize(("history", "expected"), CASES.values(), ids=CASES)
def test_layout(history, expected):
    made, sent, raw = rewritten(history)
    assert written(sent, raw) == expected
    assert made.fits and total_tokens(sent) <= LIMIT
    check_rewrite([item.value for item in sent], [item.value for item in raw])


def test_the_checkpoint_message_holds_the_summary_and_what_was_read():
    _, sent, _ = rewritten("U c1 r1:6000 | c2 r2:300")
    [message] = filter(user_messages.is_checkpoint, sent)
    assert SUMMARY in message.text and "part_1.py" in message.text


@pytest.mark.parametrize(("size", "cursor", "squeezed"), [(300, 3, False), (20_000, 5, True)])
def test_the_cursor_passes_the_fold_only_where_a_recent_step_was_changed(size, cursor, squeezed):
    made, _, _ = rewritten(f"U c1 r1:6000 | c2 r2:{size}")
    assert (made.folded.position, made.cursor, made.squeezed) == (3, cursor, squeezed)


def test_input_that_is_larger_than_the_window_stays_whole_and_does_not_fit():
    made, sent, raw = rewritten("U A | U:9000")
    assert sent[-1] is raw[-1] and not made.fits


def test_a_secret_in_a_folded_message_is_left_out():
    made, _, _ = rewritten("U c1 r1:6000 | c2 r2:300", secrets=["U at 0"])
    assert made.items[0].text.startswith("[redacted].")
