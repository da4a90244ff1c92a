"""A producer that fails costs the summary and never the request, and is then left alone for a while."""

import asyncio

import pytest

from foldline.compaction import fallback
from tests.faults import checks
from tests.faults.streams import encoded, response_events, stream
from tests.support import items
from tests.support.agent import TASK
from tests.support.upstream import SUMMARY, error_answer

WINDOW = 4_000
HALF = "Half a thought, and then"
REFUSAL = items.assistant("") | {"content": [{"type": "refusal", "refusal": HALF}]}
CUT_OFF = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
FAULTS = {
    "no output": lambda call: stream(call, encoded(response_events([]))),
    "blank": lambda call: stream(call, encoded(response_events([items.assistant(" \n")]))),
    "refused": lambda call: stream(call, encoded(response_events([REFUSAL]))),
    "a tool call": lambda call: stream(call, encoded(response_events([items.function_call("shell", command=HALF)]))),
    "cut off": lambda call: stream(call, encoded(response_events([items.assistant(HALF)], **CUT_OFF))),
    "reset": lambda call: stream(call, encoded(response_events([items.assistant(HALF)])[:-1]), then="reset"),
    "garbage": lambda call: stream(call, b"data: {\xff\n\n<html>"),
    "500": lambda call: error_answer(500),
    "429": lambda call: error_answer(429),
    "always too long": lambda call: error_answer(400, code="context_length_exceeded"),
}


def on_summaries(answer):
    return lambda call: answer(call) if call.purpose == "summary" else None


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.also_through("intercepted", fault="reset")
async def test_a_bad_summary_gives_a_checkpoint_without_one(upstream, proxy, agent, fault):
    upstream.intercept, counted = on_summaries(FAULTS[fault]), checks.faults_counted("producer")
    replies = await (await agent((await proxy(window=WINDOW)).url)).grow(10, 600)
    assert replies[-1].headers["x-foldline-window"] != "0"
    assert TASK in upstream.turns[-1].text and "went unsummarised" in upstream.turns[-1].text
    assert not any(HALF in call.text for call in upstream.turns)
    assert checks.faults_counted("producer") > counted
    assert upstream.refusals == []


async def test_a_summary_that_trickles_for_ever_is_given_up(upstream, proxy, agent):
    async def trickle(call):
        answer = await stream(call, encoded(response_events()[:4]))
        for _ in range(600):
            await answer.write(b": still thinking\n\n")
            await asyncio.sleep(0.05)
        return answer

    client = await agent((await proxy(window=WINDOW, timeout=1)).url)
    await client.grow(4, 500)
    upstream.intercept = on_summaries(trickle)
    reply = await client.step(headers={"x-foldline-compact": "now"})
    assert reply.headers["x-foldline-window"] != "0"
    assert not await checks.drained(lambda: not upstream.summaries[0].cancelled)


@pytest.mark.parametrize(
    "summary", [items.filler(30_000), "語" * 30_000, "\ud800\0" * 9_000], ids=["words", "run", "junk"]
)
async def test_an_oversize_summary_is_cut_to_fit(upstream, proxy, agent, summary):
    upstream.summarise = lambda call: f"It began well. {summary}"
    await (await agent((await proxy(window=WINDOW)).url)).grow(10, 600)
    assert "It began well." in upstream.turns[-1].text
    assert upstream.refusals == []


@pytest.mark.parametrize(("headers", "calls"), [({}, 2), ({"retry-after": "120"}, 1)])
async def test_a_failing_producer_is_left_alone(upstream, proxy, agent, monkeypatch, headers, calls):
    monkeypatch.setattr(fallback, "_FIRST_REST", 120)  # longer than this test takes on any machine
    upstream.intercept = on_summaries(lambda call: error_answer(429, headers=headers))
    started = await proxy(window=WINDOW)
    replies = await (await agent(started.url)).grow(24, 600)
    assert len({reply.headers["x-foldline-window"] for reply in replies}) > 4
    assert len(upstream.summaries) == calls

    upstream.intercept = None  # another account has no part in that
    await (await agent(started.url, key="sk-other")).grow(10, 600)
    assert SUMMARY in upstream.turns[-1].text


async def test_a_producer_is_used_again_after_its_rest(upstream, proxy, agent, monkeypatch):
    monkeypatch.setattr(fallback, "_FIRST_REST", 0.05)
    upstream.intercept = on_summaries(lambda call: error_answer(500) if len(upstream.summaries) <= 2 else None)
    client = await agent((await proxy(window=WINDOW)).url)
    await client.grow(10, 600)
    await asyncio.sleep(0.1)
    await client.grow(12, 600)
    assert SUMMARY in upstream.turns[-1].text
