"""The work on one text grows no faster than the text, also where no pattern is involved."""

import unicodedata

from foldline.context import pins, recall
from foldline.context.memory import folders, names
from foldline.policy.values import Pattern
from tests.memory.histories import edit, run, said, section, tool, written


def arguments_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def test_names_are_found_after_a_line_of_progress_dots():
    assert "tests/test_slow.py" in section("Names", run("pytest", "." * 59_000 + "x\n.....Passed tests/test_slow.py"))


def test_a_long_key_is_not_copied_for_each_of_its_values(monkeypatch):
    scanned = arguments_of(monkeypatch, names, "ends")

    def work(size):
        scanned.clear()
        step = tool("fetch", data := {"k" * size: [0] * size}, data)
        written(step, index=100)
        return sum(len(text) for text, _ in scanned) + len(step[0].readable(str))

    assert work(2_000) < 2.1 * work(1_000)


def test_paths_are_joined_to_a_folder_once_however_often_one_is_stated(monkeypatch):
    joins = arguments_of(monkeypatch, folders, "resolve")
    steps = edit("src/app.py"), said("<cwd> </cwd><cwd>/srv</cwd>" * 100 + "<cwd> </cwd>")
    assert section("Working directory", *steps) == "- /srv"
    assert len(joins) < 10


def test_recall_normalises_a_run_of_accents_in_short_pieces(monkeypatch):
    calls = arguments_of(monkeypatch, unicodedata, "normalize")
    assert "exact text: 1" in recall.search(said("a" + "\u0301\u0323" * 2_000 + " needle"), 1, "needle", 500, str)
    assert max(len(text) for _, text in calls) < 300


def test_no_piece_parts_a_letter_from_its_accent():
    words = "ガイド", "한글", "việt"
    for word, spelling in [*((word, unicodedata.normalize("NFD", word)) for word in words), ("ガイド", "ｶﾞｲﾄﾞ")]:
        for length in range(248, 258):
            assert "exact text: 1" in recall.search(said("字" * length + spelling), 1, word, 100, str)


def test_a_long_line_is_not_pinned_once_for_each_match():
    tickets = [f"CHG-{number}" for number in range(10_000, 12_000)]
    lines = pins.pinned_lines(said(text := " ".join(tickets)), [Pattern(r"CHG-\d+")], str)
    assert sum(map(len, lines)) < 3 * len(text)
    assert set(tickets) <= set(" ".join(lines).split())
