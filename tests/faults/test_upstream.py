"""An upstream that resets, stalls, throttles, and splits or garbles its events."""

import asyncio
import random
import socket

import pytest
from aiohttp import web

from foldline.simulator import events, rules
from foldline.simulator.server import json_answer
from tests.faults.checks import assert_clear_error
from tests.faults.effort import times
from tests.faults.streams import Gate, encoded, response_events, stream
from tests.support import items
from tests.support.proxies import eventually
from tests.support.upstream import error_answer, tool_loop

SILENCE = 0.3


def on_turns(answer):
    return lambda call: answer(call) if call.body and call.purpose == "turn" else None


@pytest.mark.parametrize("then", ["reset", "end"])
@pytest.mark.parametrize("transport", ["history", "websocket"])
@pytest.mark.also_through("intercepted")
async def test_a_stream_cut_at_any_byte_ends_in_an_error_and_is_not_resent(upstream, proxy, agent, transport, then):
    upstream.websocket = False
    client = await agent((await proxy()).url, transport)
    data = encoded(response_events())
    ends = [at for at in range(len(data) - 3) if data.startswith(b"\n\n", at)]
    cuts = [0, *(ends[2] + shift for shift in (-1, 0, 1, 2)), *random.Random(0).sample(range(ends[-1]), times(5, 300))]
    for sent, cut in enumerate(cuts, 1):
        upstream.intercept = on_turns(lambda call, cut=cut: stream(call, data[:cut], then=then))
        reply = await client.step(check=False)
        assert_clear_error(reply, "upstream_disconnected")
        assert len(upstream.calls) == sent
        # A client reads an event only once a blank line has ended it.
        assert all(frame.count(b"data:") <= 1 for frame in reply.raw.split(b"\n\n")), cut
    upstream.intercept = None
    await client.step()


@pytest.mark.also_through("intercepted")
async def test_the_error_that_ends_a_stream_is_numbered_after_its_events(upstream, proxy, agent):
    client = await agent((await proxy()).url)
    upstream.intercept = on_turns(lambda call: stream(call, encoded(response_events()[:6]), then="reset"))
    reply = await client.step(check=False)
    assert [event["sequence_number"] for event in reply.events] == list(range(8))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.also_through("intercepted")
async def test_events_split_at_any_byte_pass_unchanged(upstream, proxy, agent, newline):
    started = await proxy()
    client, rng = await agent(started.url), random.Random(0)
    data = b": hello" + 2 * newline + encoded(response_events(), newline) + b"data: [DONE]" + 2 * newline
    cuts = [*range(len(data) - 20, len(data), times(3, 1)), *rng.sample(range(len(data)), times(5, 500))]
    for cut in cuts:
        upstream.intercept = on_turns(lambda call, cut=cut: stream(call, data[:cut], data[cut:]))
        assert await raw_answer(client) == data, cut
    await started.flush()
    assert started.store.database.rows("SELECT SUM(output_tokens) FROM turns") == [(9 * len(cuts),)]


async def raw_answer(client):
    body = client.fields | {"input": "Hello."}
    async with client.session.post(f"{client.url}/responses", json=body) as answer:
        return await answer.read()


@pytest.mark.parametrize("events_sent", [None, 0, 1, 4], ids=["no headers", "no events", "no output", "no end"])
@pytest.mark.also_through("intercepted")
async def test_a_stall_ends_in_a_timeout(upstream, proxy, agent, events_sent):
    client = await agent((await proxy(timeout=SILENCE)).url)
    opening = encoded(response_events()[: events_sent or 0])
    upstream.intercept = on_turns(
        lambda call: asyncio.Event().wait() if events_sent is None else stream(call, opening, then="stall")
    )
    assert_clear_error(await client.step(check=False), "upstream_timeout", 200 if events_sent else 504)
    await eventually(lambda: [call.cancelled for call in upstream.calls] == [True])


@pytest.mark.also_through("intercepted")
async def test_an_upstream_that_never_reads_a_large_body_times_out(proxy, agent, stack):
    deaf = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    client = await agent((await proxy(upstream=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", timeout=SILENCE)).url)
    async with asyncio.timeout(20):
        reply = await client.step(check=False, padding="x" * 20_000_000)
    assert_clear_error(reply, "upstream_timeout", 504)


@pytest.mark.also_through("intercepted")
async def test_an_upstream_that_is_down(proxy, agent, stack):
    closed = stack.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    client = await agent((await proxy(upstream=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")).url)
    assert_clear_error(await client.step(check=False), "upstream_unreachable", 502)
    assert_clear_error(await client.request("GET", "/models"), "upstream_unreachable", 502)


@pytest.mark.parametrize("fault", ["upstream_timeout", "upstream_disconnected"])
@pytest.mark.also_through("intercepted")
async def test_a_websocket_that_stalls_or_breaks_mid_response(upstream, proxy, agent, fault):
    client = await agent((await proxy(timeout=1 if fault == "upstream_timeout" else 60)).url, "websocket")
    await client.step()
    upstream.queue(gate := Gate(tool_loop))
    step = asyncio.create_task(client.step(check=False))
    await gate.reached.wait()
    if fault == "upstream_disconnected":
        upstream.calls[-1].request.transport.abort()
    assert_clear_error(await step, fault)
    assert len(upstream.calls) == 2
    await client.disconnect()
    await client.step()


@pytest.mark.also_through("intercepted")
async def test_an_idle_websocket_is_no_stall(proxy, agent):
    client = await agent((await proxy(timeout=0.8)).url, "websocket")
    await client.step()
    await asyncio.sleep(1)
    await client.step()


@pytest.mark.parametrize("transport", ["history", "history_plain", "chain"])
@pytest.mark.also_through("intercepted", transport="history")
async def test_a_429_reaches_the_client_with_its_retry_after(upstream, proxy, agent, transport):
    client = await agent((await proxy(window=4_000)).url, transport)
    await client.grow(9, 500)
    sent = len(upstream.turns)
    throttle = {"code": "rate_limit_exceeded", "headers": {"retry-after": "7"}}
    upstream.intercept = on_turns(lambda call: error_answer(429, "Maximum context length a minute.", **throttle))
    reply = await client.step(check=False)
    assert_clear_error(reply, "rate_limit_exceeded", 429)
    assert (reply.headers["retry-after"], reply.headers.get("x-should-retry")) == ("7", None)
    assert len(upstream.turns) == sent + 1
    upstream.intercept = None
    await client.step()


async def test_an_overflow_after_output_was_seen_is_not_resent(upstream, proxy, agent):
    client = await agent((await proxy()).url)
    await client.grow(6, 500)
    begun = response_events()[:4]
    failed = events.failure_events(begun[0]["response"], rules.overflow().error)
    upstream.intercept = on_turns(lambda call: stream(call, encoded(begun), encoded(failed)))
    assert (await client.step(check=False)).events == begun + failed
    assert len(upstream.turns) == 7


@pytest.mark.parametrize("transport", ["history", "websocket"])
async def test_an_upstream_that_overflows_whatever_it_is_sent(upstream, proxy, agent, transport):
    client = await agent((await proxy()).url, transport)
    await client.grow(8, 500)
    upstream.window = 1
    assert_clear_error(await client.step(check=False), "context_length_exceeded", 400)
    assert len(upstream.calls) < 8 + 40


@pytest.mark.parametrize(
    "usage", [None, {}, {"input_tokens": 0}, {"input_tokens": "many", "output_tokens": -1}], ids=str
)
async def test_without_usage_a_long_conversation_still_fits(upstream, proxy, agent, monkeypatch, usage):
    monkeypatch.setattr(events, "usage", lambda *counts: usage)
    started = await proxy(window=4_000)
    replies = await (await agent(started.url)).grow(14, 500)
    assert replies[-1].response["usage"] == usage
    assert upstream.refusals == []
    await started.flush()
    [(counted,)] = started.store.database.rows("SELECT input_tokens FROM conversations")
    assert counted == pytest.approx(sum(call.tokens for call in upstream.turns), rel=0.15)


@pytest.mark.parametrize(
    ("status", "body"), [(502, b"<html>Bad gateway</html>"), (200, b""), (200, b"[1]"), (200, b'{"output":7,"id":[]}')]
)
@pytest.mark.also_through("intercepted")
async def test_an_answer_in_no_known_shape_passes_unchanged(upstream, proxy, agent, status, body):
    client = await agent((await proxy()).url, "chain", stream=False)
    upstream.intercept = on_turns(lambda call: web.Response(status=status, body=body, content_type="text/html"))
    reply = await client.step(check=False)
    assert (reply.status, reply.raw) == (status, body)


@pytest.mark.also_through("intercepted")
async def test_a_plain_answer_that_is_cut_short(upstream, proxy, agent):
    async def half(call):
        answer = web.StreamResponse(headers={"content-type": "application/json", "content-length": "900"})
        await answer.prepare(call.request)
        await answer.write(b'{"id":"resp_1",')
        call.request.transport.close()
        return answer

    client = await agent((await proxy()).url, "history_plain")
    upstream.intercept = on_turns(half)
    assert_clear_error(await client.step(check=False), "upstream_disconnected", 502)


@pytest.mark.parametrize("fault", ["refusal", "reset", "plain"])
@pytest.mark.also_through("intercepted")
async def test_a_fault_in_the_round_after_a_recall_ends_the_one_stream(upstream, proxy, agent, fault):
    client = await agent((await proxy(window=4_000)).url)
    await client.grow(10, 500)
    answers = {
        "refusal": lambda call: error_answer(500, code="server_error"),
        "reset": lambda call: stream(call, encoded(response_events()[:1]), then="reset"),
        "plain": lambda call: json_answer({}),
    }

    def recall(call):
        upstream.intercept = on_turns(answers[fault])
        return [items.assistant("Let me look."), items.function_call("foldline_recall", query="part")]

    upstream.queue(recall)
    reply = await client.step(10, check=False)
    assert_clear_error(reply, "server_error" if fault == "refusal" else "upstream_disconnected", 200)
    assert (reply.text, reply.events[-1]["type"]) == ("Let me look.", "response.failed")
    assert b"foldline_recall" not in reply.raw
    upstream.intercept = None
    await client.step()
