import pytest

from foldline.context.memory import names
from tests.memory.histories import edit, run, said, tool, written


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("see src/cart.py, then call addItem().", ["src/cart.py", "addItem"]),
        ("order W2378156 (https://shop.example/o?id=1).", ["W2378156", "https://shop.example/o?id=1"]),
        ("次にsrc/cart.pyのadd_itemを直す", ["src/cart.py", "add_item"]),
        ("「資料/設計書.md」と 注文-20417 です", ["資料/設計書.md", "注文-20417"]),
        ("вызови получить_заказ сейчас", ["получить_заказ"]),
        ("https://ja.example/wiki/東京 を見る", ["https://ja.example/wiki/東京"]),
        (r"C:\new\cart.py and 'one\nsecond_line'", [r"C:\new\cart.py", "second_line"]),
        ("diff --git a/src/tax.py b/src/tax.py\n--- a/src/tax.py\n+++ b/src/tax.py", ["src/tax.py"]),
        ("a folder named b/cart.py", ["b/cart.py"]),
        ("self.unit_price * self.lines + this.taxRate", ["self.unit_price", "self.lines", "this.taxRate"]),
        ("Plain words took 1.25s in 2026. これは普通の文章です。 Обычные слова", []),
        ("\x1b[1mecho \\x1b[38;2;255mload_cart", ["load_cart"]),
        ("10:42:05.993Z waited 1_000_000", []),
    ],
)
def test_names_in_any_script(text, found):
    assert list(names.find(text)) == found


def test_symbols_go_under_their_file_and_files_under_their_folder():
    text = written(
        run("ls", "docs/a.md\ndocs/b.md\ndocs/c.md"),
        run("grep -rn class .", "lib/tax.py:3:class Levy:"),
        tool("read", {"path": "/srv/my shop/cart.py"}, "def add_item(): return MAX_ITEMS"),
        index=500,
    )
    assert "- docs/: a.md b.md c.md\n" in text
    assert "- lib/tax.py: Levy\n" in text
    assert "- /srv/my shop/cart.py: MAX_ITEMS add_item\n" in text


def test_a_used_path_appears_whole():
    paths = [f"/srv/shop/src/part{n}.py" for n in range(5)]
    text = written(said("<cwd>/srv/shop</cwd>"), *map(edit, paths), baseline=500, index=500)
    assert all(path in text for path in paths)


def test_nothing_is_spent_on_what_the_model_sees_anyway():
    text = written(run("ls", "first_name second_name"), index=500, visible="use shop.first_name here")
    assert "second_name" in text
    assert "first_name" not in text


def test_use_and_recency_decide_what_fits():
    noise = [run("ls", " ".join(f"seen_{step}_{n}" for n in range(30))) for step in range(20)]
    text = written(edit("a.py", new="used_early"), *noise, index=150)
    assert "used_early" in text
    assert "seen_19_" in text
    assert "seen_0_" not in text


def test_the_projects_names_are_listed_and_a_librarys_are_not():
    code = "type Plan struct {\n\tForce bool\n}\nfunc buildPlan() { buf.Reset(); out.Write(buf.Bytes(), plan.Force) }"
    text = written(tool("write", {"path": "plan.go", "content": code}, "ok"), index=500)
    assert "buildPlan" in text and "plan.Force" in text
    assert "buf." not in text


def test_a_dependencys_name_is_listed_once_the_agent_has_used_it():
    text = written(edit("a.go", new="packp.NewUpdateRequests(strings.TrimSpace(name))"), index=500)
    assert "packp.NewUpdateRequests" in text and "TrimSpace" not in text


def test_no_file_is_listed_twice():
    reads = [tool("read", {"path": f"/srv/shop/part{n}.py"}, "pass") for n in range(3)]
    text = written(said("<cwd>/srv/shop</cwd>"), *reads, edit("/srv/shop/cart.py"), baseline=2_000, index=500)
    assert [text.count(name) for name in ("part0.py", "part1.py", "part2.py", "cart.py")] == [1] * 4
