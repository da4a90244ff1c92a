"""The real Codex CLI. Its own instructions and tools take about 6,500 tokens of every request."""

import pytest

from foldline.codec import jsonio
from tests.support import items
from tests.support.codex import Codex

BOTH_TRANSPORTS = pytest.mark.parametrize("websocket", [False, True], ids=["http", "websocket"])
CODEX_COMPACTS_AT = 244_800  # 90% of the window in its catalogue


async def run_errand(errand, codex, *, parts, tokens, batch=1):
    """Codex prints `batch` files a step. `login=False` keeps the user's shell profile out of it."""
    for part in range(parts):
        (codex.work / f"part-{part}.txt").write_text(f"Part {part} begins.\n{items.filler(tokens, part)}")
    calls = [items.function_call("exec_command", cmd=f"cat part-{part}.txt", login=False) for part in range(parts)]
    errand.upstream.queue(*([items.reasoning(), *calls[at : at + batch]] for at in range(0, parts, batch)))
    errand.upstream.script = lambda call: errand.answer
    assert (await codex.run(errand.rule)).stdout.strip() == errand.answer
    turns = [turn for turn in errand.upstream.turns if turn.response.get("output")]
    assert all(errand.rule in turn.text for turn in turns)
    return turns


def own_compactions(codex):
    [rollout] = codex.rollouts
    return [jsonio.loads(line)["type"] for line in rollout.read_bytes().splitlines()].count("compacted")


@BOTH_TRANSPORTS
async def test_codex_works_past_the_window(errand, upstream, proxy, tmp_path, websocket):
    foldline = await proxy(window=20_000)
    codex = Codex(tmp_path, foldline.url, websocket=websocket)
    turns = await run_errand(errand, codex, parts=16, tokens=2000)
    assert all(f"Part {part} begins." in turn.text for part, turn in enumerate(turns[1:]))
    assert all(bool(turn.connection) == websocket for turn in turns)

    await codex.run("resume", "--last", "Which folder is off limits?")
    assert errand.rule in upstream.turns[-1].text
    assert "Part 0 begins." not in items.text_of([item for item in upstream.turns[-1].items if "call_id" in item])
    assert upstream.refusals == []
    assert [event.status for event in await errand.events(foldline)].count("installed") >= 2
    assert own_compactions(codex) == 0


@BOTH_TRANSPORTS
async def test_with_no_window_foldline_acts_before_codex_compacts(errand, upstream, proxy, tmp_path, websocket):
    upstream.window = 922_000
    foldline = await proxy(window=None)
    codex = Codex(tmp_path, foldline.url, websocket=websocket)
    turns = await run_errand(errand, codex, parts=40, tokens=8000, batch=2)
    assert 150_000 < max(turn.tokens for turn in turns) < CODEX_COMPACTS_AT
    assert upstream.refusals == []
    assert {event.status for event in await errand.events(foldline)} == {"installed"}
    assert own_compactions(codex) == 0


@pytest.mark.parametrize("native", [True, False], ids=["by-the-upstream", "by-foldline"])
async def test_codexs_own_compaction_is_served(errand, upstream, proxy, tmp_path, native):
    upstream.compaction_trigger = upstream.compact_endpoint = native
    foldline = await proxy(window=100_000)
    codex = Codex(tmp_path, foldline.url, websocket=True, model_auto_compact_token_limit=16_000)
    turns = await run_errand(errand, codex, parts=12, tokens=2000)
    events = await errand.events(foldline)
    assert own_compactions(codex) == [event.trigger for event in events].count("client") >= 1
    assert len(events) >= 2
    assert len({event.root for event in events}) == 1
    assert any(item.get("type") == "compaction" for item in turns[-1].items) == native
    assert bool(upstream.summaries) != native
    assert ("part-0.txt" in turns[-1].text) != native, "Foldline's item is expanded, and holds what was read first"
    # Only by trying can Foldline learn that the upstream has no compaction.
    assert all(call.body["input"][-1]["type"] == "compaction_trigger" for call in upstream.refusals)
    assert len(upstream.refusals) <= (not native)
