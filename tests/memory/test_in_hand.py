"""The files and records in hand: what they show is what was last seen, with the edits since."""

import random

import pytest

from foldline.codec import tokens
from foldline.context.memory.reading import Reading
from tests.memory.histories import hide_secrets, run, said, tool, written

LINES = [f"value_{number} = compute({number})" for number in range(1, 41)]
BODY = "\n".join(LINES)


def read(path="app.py", lines=LINES, start=1, **more):
    numbered = "\n".join(f"{number:6}→{line}" for number, line in enumerate(lines, start))
    return tool("Read", {"file_path": path, **({"offset": start} if start > 1 else {}), **more}, numbered)


def replace(old, new, output="Updated.", path="app.py", **more):
    return tool("Edit", {"file_path": path, "old_string": old, "new_string": new, **more}, output)


def patch(*lines):
    return tool("apply_patch", "\n".join(["*** Begin Patch", *lines, "*** End Patch"]), "Success.")


def shown(*steps, budget=2_000, **more):
    return written(*steps, in_hand=budget, **more)


@pytest.mark.parametrize(
    "step",
    [
        read(),
        tool("read", {"path": "app.py"}, BODY),
        tool("read", {"filePath": "app.py"}, "<content>\n" + "\n".join(f"{n}: {x}" for n, x in enumerate(LINES, 1))),
        tool("read", {"path": "app.py"}, "\n".join(f"{n:4}  {x}" for n, x in enumerate(LINES, 1))),
        tool("read", {"path": "app.py"}, "\n".join(f"{n} | {x}" for n, x in enumerate(LINES, 1))),
        tool("write", {"path": "app.py", "content": BODY}, "Wrote it."),
        run("sed -n '1,220p' app.py", BODY + "\n"),
        run("cat app.py", BODY, None),
        run("nl -ba app.py | sed -n '1,40p'", "\n".join(f"{n:6}\t{x}" for n, x in enumerate(LINES, 1))),
        run(f"cat > app.py <<'EOF'\n{BODY}\nEOF"),
        run("git diff", "diff --git a/app.py b/app.py\n+++ b/app.py\n@@ -1,41 +1,40 @@\n-old\n " + "\n ".join(LINES)),
        patch("*** Add File: app.py", *(f"+{line}" for line in LINES)),
    ],
)
def test_a_file_is_known_however_it_was_read_or_written(step):
    assert shown(step) == f"=== app.py\n@@ line 1\n{BODY}"


@pytest.mark.parametrize(
    "edit",
    [
        replace("compute(7)", "changed()"),
        replace(LINES[6], "value_7 = changed()", replace_all=True),
        tool("edit", {"path": "app.py", "edits": [{"oldText": "compute(7)", "newText": "changed()"}]}, "Done."),
        patch("*** Update File: app.py", "@@", f" {LINES[5]}", f"-{LINES[6]}", "+value_7 = changed()"),
    ],
)
def test_later_edits_are_applied(edit):
    assert shown(read(), edit) == f"=== app.py\n@@ line 1\n{BODY.replace('compute(7)', 'changed()')}"


def test_gaps_are_marked_and_reads_that_meet_are_joined():
    steps = read(lines=LINES[:5], limit=5), read(lines=LINES[29:32], start=30), read(lines=LINES[3:8], start=4)
    assert shown(*steps).split("\n") == ["=== app.py", "@@ line 1", *LINES[:8], "@@ line 30", *LINES[29:32]]


@pytest.mark.parametrize(
    "step",
    [
        replace("compute(7)", "changed()", "<tool_use_error>String to replace not found.</tool_use_error>"),
        replace("compute(7)", "changed()", "The user doesn't want to proceed with this tool use."),
        tool("Read", {"file_path": "app.py"}, "File unchanged since last read."),
        run("sed -i 's/a.*\\./b/' other.py && rm -rf build"),
        run("git restore other.py"),
        run("git checkout HEAD -- other.py"),
        run("git checkout other.py", "Updated 1 path from the index"),
        run("# git checkout main comes later\nls"),
    ],
)
def test_what_changed_nothing_leaves_the_file_as_it_was(step):
    assert shown(read(), step) == shown(read())


@pytest.mark.parametrize(
    "step",
    [
        run("sed -i s/compute/count/ src/app.py"),
        run("sed -i s/compute/count/ src/*.py"),
        run("git checkout main"),
        run("git checkout -- ."),
        run("git restore src"),
        run("git restore --source HEAD~1 src/app.py"),
        run("git checkout HEAD -- src/app.py"),
        run("git restore other.py && git pull"),
        run("rm -rf src"),
        run("python3 - <<EOF\nopen('src/app.py', 'w').write('')\nEOF"),
        patch("*** Delete File: src/app.py"),
        tool("edit_lines", {"path": "src/app.py", "line": 7, "new_text": "pass"}, "Done."),
    ],
)
def test_a_change_that_cannot_be_followed_takes_the_file_away(step):
    assert "compute" in shown(read("src/app.py"))
    assert "compute" not in shown(read("src/app.py"), step)


def test_replaced_lines_go_even_where_a_tool_marked_each_line_its_own_way():
    marked = tool("read", {"path": "app.py"}, "\n".join(f"L{n}#ab {line}" for n, line in enumerate(LINES)))
    text = shown(marked, replace("\n".join(LINES[5:9]), "changed = True"))
    assert "changed = True" in text and [line for line in LINES if line not in text] == LINES[5:9]


def test_an_edit_in_the_recent_steps_counts_too():
    text = shown(read(), unfolded=replace("compute(7)", "changed()"))
    assert "compute(8)" in text and "compute(7)" not in text


def test_what_the_recent_steps_show_is_not_repeated():
    assert shown(read(), unfolded=read()) == ""


def test_a_small_budget_goes_to_what_the_agent_wrote():
    text = shown(read(), replace("compute(7)", "changed()"), *map(module, ("one", "two", "three")), budget=300)
    assert "value_7 = changed()" in text and tokens.count(text) <= 300


def module(name, count=72):
    return read(f"{name}.py", [f"{name}_{n:02} = load({n})" for n in range(count)], start=101)


@pytest.mark.parametrize(
    "step",
    [
        said("Why is first_45 wrong?"),
        run("pytest", "NameError: first_45", 1),
        run("grep -rn first_45 .", "first.py:46"),
    ],
)
def test_code_that_shares_a_rare_word_with_the_latest_steps_comes_first(step):
    steps = module("first"), module("later")
    assert "first_45" not in shown(*steps, budget=200)
    assert "first_45 = " in shown(*steps, step, budget=200)


def test_a_file_that_the_agent_keeps_reading_gives_way():
    text = shown(module("first"), module("later"), module("later"), module("later"), budget=200)
    assert "first_" in text and "later_" not in text


def test_what_was_read_since_the_latest_edit_comes_before_what_was_read_for_it():
    edit = replace("old = 1", "new = 2", path="elsewhere.py")
    text = shown(module("first"), module("first"), edit, *[module("later")] * 3, budget=200)
    assert "later_" in text and "first_" not in text


def test_a_scratch_script_gives_way_to_the_projects_files():
    steps = [tool("write", {"path": path, "content": BODY}, "Wrote it.") for path in ("/srv/app.py", "/tmp/fix.py")]
    assert "/tmp/fix.py" in shown(*steps)
    assert "/srv/app.py" in (text := shown(*steps, budget=200)) and "/tmp/fix.py" not in text


def test_a_roomy_budget_keeps_the_passage_around_an_edit():
    edit = replace("first_500 = load(500)", "first_500 = changed()", path="first.py")
    text = shown(module("first", 2_000), edit, budget=6_000)
    assert all(f"first_{n} = " in text for n in range(440, 560)) and "first_1900 = " not in text


def reliance(*steps):
    items = [item for step in steps for item in step]
    return Reading(items, "", str, in_hand=8_000, names=0).files.reliance


def test_reliance_tells_an_agent_that_edits_from_memory_from_one_that_reads_first():
    others = [module(f"other{n}", 500) for n in range(4)]
    edits = [replace(line, f"{line} + 1") for line in LINES[20:30]]
    assert reliance(read(), *others, *edits) > 1 > reliance(*others, read(), *edits)
    assert reliance(said("Hello."), run("ls", "app.py")) == 1


def test_secrets_stay_out():
    text = shown(read(lines=["api_key = 'sk-hunter2'"]), redact=hide_secrets)
    assert "api_key" in text and "hunter2" not in text


@pytest.mark.parametrize("seed", range(30))
def test_each_part_that_is_shown_is_in_the_file_now(seed):
    chance, steps = random.Random(seed), []
    fresh = (line for n in range(10**6) for line in [f"call_number({n})", *[chance.choice(["}", ""])] * (n % 3 == 0)])
    lines = [next(fresh) for _ in range(120)]
    for _ in range(40):
        at = chance.choice([at for at, line in enumerate(lines) if len(line) > 1])
        old, new = lines[at : at + chance.randint(1, 8)], [f"{next(fresh)};" for _ in range(chance.randint(1, 6))]
        if (kind := chance.choice(["read", "print", "edit", "patch"])) == "read":
            steps += read(lines=lines[at : at + 25], start=at + 1, limit=25)
        elif kind == "print":
            steps += run(f"sed -n '{at + 1},{at + 25}p' app.py", "\n".join(lines[at : at + 25]) + "\n")
        elif "\n".join(lines).count("\n".join(old)) == 1:
            hunk = [*(f"-{line}" for line in old), *(f"+{line}" for line in new)]
            steps += (
                replace("\n".join(old), "\n".join(new))
                if kind == "edit"
                else patch("*** Update File: app.py", "@@", *hunk)
            )
            lines[at : at + len(old)] = new
    _, *parts = shown(steps, budget=5_000).split("\n@@")
    assert parts
    for heading, _, part in (part.partition("\n") for part in parts):
        assert part.strip() in "\n".join(lines)
        if heading.startswith(" line"):
            assert "\n".join(lines[int(heading.split()[1]) - 1 :]).startswith(part)


def order(number, status):
    return {"order_id": number, "status": status, "items": [f"item number {n}" for n in range(30)]}


def test_records_stay_whole_until_an_action_may_have_changed_them():
    steps = [tool("get_order", {"order_id": number}, order(number, "open")) for number in ("A-1", "A-2")]
    text = shown(said("Cancel A-1."), *steps, tool("cancel_order", {"order_id": "A-1"}, "Cancelled."))
    assert '"A-2", "status": "open"' in text and "item number 29" in text
    assert "A-1" not in text
