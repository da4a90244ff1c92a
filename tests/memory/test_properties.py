"""What holds for any history."""

import random

import pytest

from foldline.codec import tokens
from foldline.context.memory import Memory
from foldline.context.memory.reading import Reading
from foldline.context.memory.writer import MemoryBudgets, MemoryWriter
from tests.memory.histories import edit, hide_secrets, random_history, remember, run, said, tool, written

SEEDS = range(8)


@pytest.mark.parametrize("seed", SEEDS)
def test_batches_and_storage_make_no_difference(seed):
    items = random_history(seed, 400 if seed == 0 else 60)
    cuts = sorted(random.Random(seed).sample(range(len(items)), 5))
    memory = Memory()
    for start, end in zip([0, *cuts], [*cuts, len(items)], strict=True):
        before = memory.dump()
        longer = memory.extended(items[start:end], str)
        assert memory.dump() == before
        memory = Memory.load(longer.dump())
        assert memory == longer
    whole = remember(items)
    assert memory.dump() == whole.dump()


@pytest.mark.parametrize("seed", SEEDS)
def test_rendering_keeps_to_its_budgets_and_its_structure(seed):
    items = random_history(seed, 80)
    for baseline, index in [(0, 0), (5, 5), (100, 0), (0, 100), (100, 100), (2_000, 0), (2_000, 4_000)]:
        text = written(items, baseline=baseline, index=index)
        lines = text.split("\n") if text else []
        assert tokens.count(text) <= baseline + index
        assert bool(text) == (baseline + index >= 100)
        assert all(line.startswith(("## ", "- ", "  > ")) and line.isprintable() for line in lines)
        assert sum(line.startswith("## Plan") for line in lines) <= bool(baseline)
        assert ("## Names" in text) == (index >= 100)


def test_a_small_budget_goes_to_what_matters_most():
    steps = [run(f"make part{n}") for n in range(50)]
    text = written(edit("cart.py"), *steps, run("pytest", "E   KeyError: 'sku'", 1), baseline=100)
    assert "KeyError: 'sku'" in text
    assert "cart.py" in text


def test_size_is_bounded():
    def batch(start):
        steps = [edit(f"f{n}.py", new=" ".join(f"v{n}_{k}" for k in range(20))) for n in range(start, start + 600)]
        steps += [run(f"tool{n}", f"error: {n}", 1) + edit(f"g{n}.py")[:1] for n in range(start, start + 300)]
        return [item for step in steps for item in step]

    memory = remember(batch(1_000))
    size = len(memory.dump())
    for start in (2_000, 3_000):
        memory = memory.extended(batch(start), str)
    assert len(memory.dump()) < 1.3 * size


@pytest.mark.parametrize("data", [b"", b"[]", b'{"version": 3}', b'{"names": {"a": 1}}'])
def test_unknown_data_is_refused(data):
    with pytest.raises(ValueError, match="validation error"):
        Memory.load(data)


def test_redacted_text_is_never_stored():
    stored = remember(
        said("use sk-hunter2", "assistant"),
        run("deploy --key sk-hunter2", "error: sk-hunter2 expired", 1),
        tool("login", {"pin": "424242"}, '{"token_id": "\\u0073k-hunter2"}'),
        redact=hide_secrets,
    ).dump()
    assert b"expired" in stored
    assert b"hunter2" not in stored
    assert b"424242" not in stored


@pytest.mark.parametrize("seed", SEEDS)
def test_reading_ahead_makes_no_difference(seed):
    chance, file = random.Random(seed), "\n".join(f"value_{n} = compute({n})" for n in range(40))
    steps = [random_history(seed * 100 + n, 6) for n in range(20)]
    steps += [run(f"cat app{n}.py", file) for n in range(6)] + [run("git stash")] * (seed % 2)
    steps += [tool("edit", {"path": f"app{n}.py", "old": "value_7 =", "new": "seventh ="}, "ok") for n in range(6)]
    chance.shuffle(steps)
    items = [item for step in [*steps, run("cat last.py", file), run("pytest")] for item in step]
    fold = len(items) - 2
    state, budgets = remember(items[:fold]).state, MemoryBudgets(0, 8_000, 1_000, 1_000)

    def text(read_to):
        reading = Reading(items[:read_to], state.folder, str, in_hand=8_000, names=1_000)
        reading.set_aside()
        reading.catch_up(items, str)
        return MemoryWriter(state, reading, fold).write(budgets, "")

    assert text(len(items)).files and text(chance.randrange(len(items))) == text(len(items))
