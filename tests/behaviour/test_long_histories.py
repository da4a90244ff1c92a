"""A history that arrives at many times the window is summarised whole, in pieces."""

import asyncio
import re

import pytest

from tests.behaviour.helpers import WINDOW, checkpoint_in, policy
from tests.support import items

FACT = re.compile(r"FACT\d+")
WHOLE = ["history", "chat", "chat_strict", "messages"]


def history(steps, seed=0):
    """Every fifth step has a fact in the middle of its output, and each has its own command."""
    made = [items.user(f"Audit the ledgers of branch {seed}.")]
    for n in range(steps):
        half = items.filler(150, f"{seed}/{n}")
        made += items.tool_step(f"{half}\n{f'FACT{n}' * (n % 5 == 0)}\n{half}", f"audit ledger{n}x", reasoned=False)
    return made


@pytest.fixture(autouse=True)
def keeps_every_fact(upstream):
    upstream.summarise = lambda call: "Facts: " + " ".join(dict.fromkeys(FACT.findall(call.text)))


def seen_by_summariser(upstream):
    return "\n".join(call.text for call in upstream.summaries if not call.refusal)


@pytest.mark.parametrize("transport", WHOLE)
async def test_every_fact_of_five_windows_reaches_the_model(start, upstream, transport):
    _, client = await start(transport)
    await client.send(*history(60))
    assert set(FACT.findall(upstream.turns[-1].text)) == {f"FACT{n}" for n in range(0, 60, 5)}
    assert "unsummarised" not in checkpoint_in(upstream.turns[-1])
    assert len(upstream.summaries) <= 8 and not upstream.refusals


async def test_the_pieces_are_asked_for_side_by_side(start, upstream):
    everyone = asyncio.Barrier(3)

    async def waiting(call):
        await everyone.wait()
        return "A note."

    upstream.summarise = waiting
    _, client = await start(policy=policy("summary_calls = 3"))
    await client.send(*history(60))
    assert checkpoint_in(upstream.turns[-1]).count("A note.") == 3


@pytest.mark.parametrize("transport", WHOLE)
async def test_past_the_calls_allowed_outputs_give_way_before_any_step(start, upstream, transport):
    _, client = await start(transport, policy=policy("summary_calls = 2"))
    await client.send(*history(90))
    known = seen_by_summariser(upstream) + upstream.turns[-1].text.partition("</folded_summary>")[2]
    assert [n for n in range(90) if f"ledger{n}x" not in known] == []
    assert len(upstream.summaries) == 2 and "unsummarised" not in checkpoint_in(upstream.turns[-1])


async def test_steps_that_even_then_do_not_fit_are_the_oldest_and_are_named(start, upstream):
    _, client = await start(policy=policy("summary_calls = 2"))
    await client.send(*history(300))
    first_seen = min(map(int, re.findall(r"ledger(\d+)x", seen_by_summariser(upstream))))
    assert f"unsummarised: 1-{first_seen}." in checkpoint_in(upstream.turns[-1])
    assert all("Audit the ledgers" in call.text for call in upstream.summaries)


async def test_a_window_that_nobody_stated_is_found_by_dividing_again(start, upstream):
    upstream.window = WINDOW
    _, client = await start(window=None)
    await client.send(*history(40))
    assert set(FACT.findall(upstream.turns[-1].text)) == {f"FACT{n}" for n in range(0, 40, 5)}


async def test_a_piece_that_fails_is_marked_and_costs_no_other(start, upstream):
    facts = upstream.summarise
    upstream.summarise = lambda call: "" if "FACT30" in call.text else facts(call)
    _, client = await start()
    await client.send(*history(60))
    shown = checkpoint_in(upstream.turns[-1])
    assert "steps went unsummarised" in shown and {"FACT0", "FACT50"} <= set(FACT.findall(shown))


async def test_forcing_it_again_and_again_buys_one_call_each(start, upstream, agent):
    running, _ = await start()
    bought = []
    for seed in range(6):
        before = len(upstream.summaries)
        await (await agent(running.url, user=f"user {seed}")).send(*history(30, seed))
        bought.append(len(upstream.summaries) - before)
    assert min(bought[:4]) > 1 and bought[4:] == [1, 1]


@pytest.mark.parametrize("transport", WHOLE)
@pytest.mark.parametrize("producer", ["baseline", "summary"])
async def test_a_history_whose_size_is_sampled_fits_at_once(start, upstream, monkeypatch, transport, producer):
    monkeypatch.setattr("foldline.context.sampling.COUNTED_BYTES", 1_000)
    monkeypatch.setattr("foldline.context.sampling._SAMPLES", 16)
    running, client = await start(transport, policy=policy(f'producer = "{producer}"'))
    await client.send(*history(60))
    await running.flush()
    assert "ledger59x" in upstream.turns[-1].text and not upstream.refusals
    [(before,)] = running.store.database.rows("SELECT tokens_before FROM checkpoints")
    assert 4 * WINDOW < before < 10 * WINDOW
