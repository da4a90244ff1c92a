import random
import re

import pytest

from foldline.codec import tokens
from foldline.context import recall
from tests.memory.histories import edit, hide_secrets, random_history, run, said, tool


def search(items, query, budget=1_000, folded=None):
    return recall.search(items, len(items) if folded is None else folded, query, budget, hide_secrets)


def handles(answer):
    return re.findall(r"^\[(h:\w+)@\d+\]", answer, re.M)


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("the price is $5.00 (net) [a-z]*", "$5.00 (net) [a-z]*"),
        ("昨日の会議で納期は三月に変更されました", "納期"),
        ("昨日の会議で納期は三月に変更されました", "納期の変更について"),
        ("ｻｰﾊﾞｰ ＡＢＣ１２３", "サーバー abc123"),
        ("Заказ ОТМЕНЁН", "отменён"),
        ("die Straße", '"STRASSE"'),
        ("wrote cart_total.py", "src/cart_total.py"),
    ],
)
def test_finds_text_in_any_script_deep_in_an_output(text, query):
    filler = "ﬃ ㍿ filler\n" * 3_000  # folding changes its length
    answer = search(said("hello") + run("cat notes.txt", f"{filler}{text}\n{filler}"), query)
    assert text in answer
    assert "output of terminal(cat notes.txt)" in answer


def test_finds_text_that_json_escaped():
    items = edit("a.py", new='say("こんにちは")') + tool("get", {}, {"city": "東京"})
    assert handles(search(items, 'say("こんにちは")')) == list(map(recall.handle, items[:2]))
    assert handles(search(items, "東京")) == [recall.handle(items[3])]


def test_the_exact_phrase_comes_first_and_then_the_rare_word():
    common = [item for n in range(20) for item in said(f"server number {n}")]
    items = said("the walrus server") + said("a walrus alone") + common
    assert handles(search(items, "walrus server"))[:2] == [recall.handle(item) for item in items[:2]]


def test_what_the_model_cannot_see_comes_first():
    items = said("port 81 then") + said("port 82 now")
    assert handles(search(items, "port", folded=1))[0] == recall.handle(items[0])
    assert handles(search(items, "port", folded=2))[0] == recall.handle(items[1])


def test_repeats_do_not_crowd_out_other_hits():
    items = said("limit = 7") + [item for _ in range(150) for item in run("cat a", "limit = 9")]
    answer = search(items, "limit")
    assert answer.count("limit = 9") == answer.count("limit = 7") == 1


def test_several_places_in_one_item():
    answer = search(run("cat log", f"needle one\n{'hay ' * 5_000}\nneedle two"), "needle")
    assert "needle one" in answer
    assert "needle two" in answer


@pytest.mark.parametrize("budget", [150, 1_000])
@pytest.mark.parametrize("alphabet", ["ab \n", "語🙂\ud800", " "])
def test_pages_join_up_to_the_whole_item(alphabet, budget):
    text = "".join(random.Random(budget).choices(alphabet, k=4_000))
    items = run("dump", text, None)
    query, read = recall.handle(items[1]), ""
    while query:
        answer = search(items, query, budget)
        assert tokens.count(answer) <= budget
        page, query = re.fullmatch(r"[^\n]*\n(.+)\n\[(?:next page: (\S+)|end)\]", answer, re.S).groups()
        read += page
    assert read == text


def test_an_excerpts_handle_reads_on_in_a_huge_line():
    items = run("dump", "x" * 10_000_000 + "needle, and what follows", None)
    place = re.search(r"h:\w+@\d+", search(items, "needle"))[0]
    assert search(items, f'foldline_recall("{place}")').endswith("needle, and what follows\n[end]")


def test_redacted_text_is_neither_shown_nor_found():
    items = run("login sk-hunter2", "welcome sk-hunter2") + tool("t", {"pin": "424242"}, '{"k": "\\u0073k-hunter2"}')
    assert not handles(search(items, "hunter2")) + handles(search(items, "424242"))
    for query in ["welcome", *map(recall.handle, items)]:
        answer = search(items, query)
        assert handles(answer)
        assert not re.search("hunter2|424242", answer)


def test_dead_ends_say_what_to_do():
    items = said("hello")
    assert "query is empty" in search(items, "  ")
    assert "Try fewer or other words" in search(items, ".*")
    assert "Copy a handle exactly" in search(items, "h:00000000")
    assert "has 5 characters" in search(items, f"{recall.handle(items[0])}@99")


@pytest.mark.parametrize("seed", range(4))
def test_any_answer_has_an_excerpt_and_is_within_its_budget(seed):
    items = random_history(seed, 40)
    for query in ["load", "заказ save 設計", "\ud800", '"', "é" * 250, "plan " * 500]:
        for budget in (150, 4_000):
            answer = search(items, query, budget)
            assert handles(answer)
            assert tokens.count(answer) <= budget


def test_the_description_is_short():
    assert tokens.count(recall.DESCRIPTION) < 110
