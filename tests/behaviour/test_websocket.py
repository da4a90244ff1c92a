"""WebSocket mode: warm-ups, lanes, reconnects, bad frames and steering."""

import asyncio

import aiohttp
import pytest

from foldline.simulator.rules import Refusal
from tests.behaviour.helpers import (
    IN_ORDER,
    NOW,
    STEP,
    WINDOW,
    check_one_response,
    checkpoint_in,
    conversation_of,
    conversations,
    extends,
    of_type,
    recall_call,
    until_compacted,
)
from tests.behaviour.steering import SteerableConnection
from tests.support import items
from tests.support.agent import TASK, Reply
from tests.support.disk import readable_bytes
from tests.support.proxies import run_foldline
from tests.support.upstream import MODEL, error_answer

both_ways = pytest.mark.parametrize("transport", ["websocket", "bridged"])


class Socket:
    """A client that sends frames when it likes."""

    def __init__(self, socket):
        self.raw = socket

    async def create(self, *given, after=None, **fields):
        chained = {"previous_response_id": after.response["id"]} if after else {}
        frame = {"type": "response.create", "model": MODEL, "store": False, "tools": [items.SHELL], "input": given}
        await self.raw.send_json(frame | chained | fields)

    async def steer(self, response_id, text):
        await self.raw.send_json({"type": "response.steer", "previous_response_id": response_id, "input": text})

    async def until(self, *kinds):
        """The events up to one of these types, or an error."""
        seen = []
        while not seen or seen[-1]["type"] not in (*kinds, "error"):
            seen.append(await self.raw.receive_json(timeout=10))
        return seen

    async def reply(self):
        return Reply(200, {}, events=await self.until("response.completed"))

    async def step(self, after, tokens=STEP, **fields):
        await self.create(*results(after, tokens), after=after, **fields)
        reply = await self.reply()
        assert reply.ok, reply.error
        return reply


def results(reply, tokens=STEP):
    calls = of_type(reply.output, "function_call")
    return [items.function_output(call, items.filler(tokens, call["id"])) for call in calls] or [items.user("Go on.")]


@pytest.fixture
def connect(start, stack):
    async def opened(transport="websocket", headers=None):
        running, client = await start(transport)
        headers = {"authorization": "Bearer sk-test"} | (headers or {})
        connecting = client.session.ws_connect(f"{running.url}/responses", headers=headers)
        return Socket(await stack.enter_async_context(connecting))

    return opened


async def test_frames_pass_unchanged_below_the_limit(connect, upstream):
    socket = await connect()
    frame = '{ "model": "test-model", "future": 1.0e2, "input": "caf\\u00e9", "type": "response.create" }'
    await socket.raw.send_str(frame)
    assert (await socket.reply()).response == upstream.calls[0].response
    assert upstream.calls[0].raw == frame.encode()


@both_ways
@pytest.mark.parametrize("opening", [[], [items.developer("You work in a sandbox.")]], ids=["empty", "preamble"])
async def test_a_warm_up_can_be_chained_from_and_is_no_turn(start, upstream, transport, opening):
    running, client = await start(transport)
    warm = await client.send(*opening, generate=False)
    check_one_response(warm)
    assert warm.output == []
    await client.grow(10, STEP)
    assert upstream.turns[-1].items[: len(opening) + 1] == [*opening, items.user(TASK)]
    assert checkpoint_in(upstream.turns[-1])
    assert [each.turns for each in await conversations(running)] == [10]


@both_ways
async def test_a_warm_up_with_a_history_past_the_window_is_compacted(start, upstream, transport):
    _, client = await start(transport)
    await client.send(*items.history(12, STEP), generate=False)
    await client.send()
    assert checkpoint_in(upstream.turns[-1])
    assert len(upstream.summaries) == 2  # one summary, in two pieces


async def test_a_warm_up_that_the_upstream_never_saw_keeps_nothing_for_its_credential(start, upstream, tmp_path):
    upstream.bad_keys.add("sk-refused")
    upstream.intercept = lambda call: error_answer(404) if call.request.method == "GET" else None
    running, client = await start("bridged", key="sk-refused", store=True)
    await client.send(items.user("Refused words."), generate=False)
    assert (await client.step(check=False)).status == 401
    await running.flush()
    assert b"Refused words." not in readable_bytes(tmp_path)
    assert not running.engine.accounts.accepted


@both_ways
async def test_a_live_chain_is_compacted_after_others_have_filled_the_cache(proxy, agent, upstream, transport):
    upstream.websocket = transport == "websocket"
    running = await proxy(WINDOW, IN_ORDER, cache_mb=1)
    client = await agent(running.url, "websocket")
    await client.grow(3, STEP)
    for number in range(40):
        await (await agent(running.url, "websocket")).ask(items.filler(2_000, number))
    await client.grow(6, STEP)
    assert checkpoint_in(upstream.turns[-1])
    assert TASK in upstream.turns[-1].text
    assert not upstream.refusals


async def test_a_live_chain_is_compacted_after_another_conversation_is_forgotten(start, agent, upstream, tmp_path):
    running, client = await start("websocket")
    await client.grow(3, STEP)
    other = (await (await agent(running.url, key="sk-other")).grow(2))[-1]
    await running.flush()
    finished = await run_foldline("forget", conversation_of(other), "--yes", "--store", tmp_path / "store.db")
    assert finished.code == 0, finished.stderr
    await client.grow(6, STEP)
    assert checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals


async def test_after_a_checkpoint_deltas_stay_deltas(start, upstream):
    _, client = await start("websocket")
    await until_compacted(client, upstream)
    await client.step(20)
    assert len(upstream.turns[-1].body["input"]) == 1
    assert len(upstream.connections) == 1


@both_ways
async def test_lanes_run_side_by_side_past_the_window(connect, upstream, transport):
    socket, latest = await connect(transport), {}
    for _ in range(10):
        for lane in "ab":
            given = results(latest[lane]) if lane in latest else [items.user(f"Task of lane {lane}.")]
            await socket.create(*given, after=latest.get(lane), stream_id=lane)
        seen = await socket.until("response.completed") + await socket.until("response.completed")
        latest = {lane: Reply(200, {}, events=[each for each in seen if each["stream_id"] == lane]) for lane in "ab"}
        for reply in latest.values():
            check_one_response(reply)
    assert all(call.text.count("Task of lane") == 1 for call in upstream.calls)
    assert len(upstream.summaries) == 2


@both_ways
async def test_a_slow_lane_holds_up_only_its_own_queue(connect, upstream, transport):
    release = asyncio.Event()

    async def echo(call):
        if call.text == "slow":
            await release.wait()
        return call.text

    upstream.script = echo
    socket = await connect(transport)
    for text, lane in (("slow", "a"), ("behind", "a"), ("beside", "b")):
        await socket.create(items.user(text), stream_id=lane)
    assert (await socket.reply()).text == "beside"
    release.set()
    assert [(await socket.reply()).text for _ in range(2)] == ["slow", "behind"]


@both_ways
async def test_a_fork_onto_another_lane_leaves_both_compactable(connect, upstream, transport):
    socket = await connect(transport)
    await socket.create(items.user(TASK), stream_id="a")
    shared = await socket.step(await socket.reply(), stream_id="a")
    for lane in "ba":
        reply = shared
        for _ in range(10):
            reply = await socket.step(reply, stream_id=lane)
        assert checkpoint_in(upstream.turns[-1])


async def test_when_the_upstream_hangs_up_the_client_reconnects_to_its_checkpoint(start, upstream):
    running, client = await start("websocket")
    await until_compacted(client, upstream)
    await upstream.close_sockets()
    assert (await client._socket.receive(timeout=10)).type is aiohttp.WSMsgType.CLOSE
    await client.disconnect()
    await client.step(20)
    assert extends(upstream.turns[-1], upstream.turns[-2])
    assert len(upstream.summaries) == len(await conversations(running)) == 1


@both_ways
async def test_a_failed_turn_leaves_the_socket_usable(start, upstream, transport):
    def fail(call):
        raise Refusal("Something broke.", code="server_error", status=500)

    _, client = await start(transport)
    await until_compacted(client, upstream)
    upstream.queue(fail)
    assert (await client.step(20, check=False)).error["message"] == "Something broke."
    check_one_response(await client.step(20))
    assert len(upstream.summaries) == 1


@both_ways
@pytest.mark.parametrize(
    "frame",
    ["", "not json", "[]", "{}", '{"type": "response.future"}', '{"type": "response.create", "input": [', b"\xff\x00"],
    ids=["empty", "text", "array", "no_type", "unknown_type", "cut", "binary"],
)
async def test_a_malformed_frame_gets_an_error_and_the_socket_lives_on(connect, transport, frame):
    socket = await connect(transport)
    await (socket.raw.send_bytes(frame) if isinstance(frame, bytes) else socket.raw.send_str(frame))
    error = await socket.raw.receive_json(timeout=10)
    assert (error["type"], error["status"], error["error"]["type"]) == ("error", 400, "invalid_request_error")
    await socket.create(items.user(TASK))
    check_one_response(await socket.reply())


async def test_a_refused_credential_fails_the_handshake(connect, upstream):
    upstream.bad_keys.add("sk-test")
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await connect()
    assert refusal.value.status == 401


@pytest.fixture
async def steerable(connect, upstream, monkeypatch):
    """A socket to an upstream that steers, and the reply at which its conversation was first compacted."""
    monkeypatch.setattr("tests.support.upstream.Connection", SteerableConnection)
    socket = await connect()
    await socket.create(*items.history(12, STEP))
    return socket, await socket.reply()


async def steer_next_response(socket, after, upstream, text):
    """Returns the events up to the response's end, having steered it once it had spoken."""
    upstream.connections[0].hold.clear()
    await socket.create(*results(after, 20), after=after)
    seen = await socket.until("response.output_text.done")
    await socket.steer(seen[0]["response"]["id"], text)
    seen += await socket.until("response.steer.accepted", "response.steer.failed")
    assert (seen[-1]["type"], seen[-1]["steer"]["previous_response_id"]) == (
        "response.steer.accepted",
        seen[0]["response"]["id"],
    )
    upstream.connections[0].hold.set()
    return Reply(200, {}, events=seen + await socket.until("response.completed"))


async def check_kept_once(socket, reply, upstream, text):
    for _ in range(12):
        reply = await socket.step(reply)
        assert upstream.turns[-1].text.count(text) == 1
    assert len(upstream.summaries) >= 2
    assert not upstream.refusals


@pytest.mark.parametrize("recalls", [False, True])
async def test_steering_starts_a_successor_and_its_words_survive_compaction(steerable, upstream, recalls):
    socket, reply = steerable
    upstream.queue(*[[items.reasoning(), recall_call("value")]] * recalls, "Writing it in Python.")
    steered = await steer_next_response(socket, reply, upstream, "Use Rust.")
    successor = await socket.reply()
    check_one_response(successor)
    assert successor.response["previous_response_id"] == steered.response["id"]
    await check_kept_once(socket, successor, upstream, "Use Rust.")


@pytest.mark.parametrize("tokens", [20, 3_000], ids=["delta", "compacted"])
async def test_steering_waits_for_the_clients_tool_output(steerable, upstream, tokens):
    socket, reply = steerable
    upstream.queue([items.function_call("shell", command="ls"), items.assistant("Looking.")])
    steered = await steer_next_response(socket, reply, upstream, "Use Rust.")
    assert not of_type(steered.events, "response.steer.pending"), "it follows response.completed"
    assert [event["type"] for event in await socket.until("response.steer.pending")] == ["response.steer.pending"]
    await check_kept_once(socket, await socket.step(steered, tokens), upstream, "Use Rust.")


async def test_steering_that_failed_never_enters_the_history(steerable, upstream):
    socket, reply = steerable
    await socket.steer(reply.response["id"], "Too late.")
    assert (await socket.until("response.steer.failed"))[-1]["steer"]["input"] == "Too late."
    paid = len(upstream.summaries)
    for _ in range(8):
        reply = await socket.step(reply)
    assert len(upstream.summaries) > paid, "the history was summarised again"
    assert not any("Too late." in call.text for call in upstream.calls)


async def test_a_response_that_the_upstream_has_evicted_is_sent_again_in_full(start, upstream):
    _, client = await start("websocket")
    await until_compacted(client, upstream)
    upstream.connections[0].cached = lambda response_id: None
    check_one_response(await client.step(20))
    assert extends(upstream.turns[-1], upstream.turns[-3])


@both_ways
@pytest.mark.parametrize("fields", [{}, {"generate": True}, {"metadata": {"stage": "generate"}}], ids=str)
async def test_the_handshakes_order_to_compact_is_obeyed_once(connect, upstream, transport, fields):
    socket = await connect(transport, NOW)
    await socket.create(generate=False)
    await socket.create(*items.history(4, STEP), after=await socket.reply(), **fields)
    reply = await socket.reply()
    assert checkpoint_in(upstream.turns[-1])
    for _ in range(2):
        reply = await socket.step(reply, 50, **fields)
    assert len(upstream.summaries) == 1


@both_ways
@pytest.mark.parametrize("steps", [1, 12], ids=["short", "compacted"])
async def test_a_response_that_was_not_stored_is_unknown_to_the_next_connection(start, upstream, transport, steps):
    _, client = await start(transport)
    previous = (await client.send(*items.history(steps, STEP))).response["id"]
    paid = len(upstream.summaries)
    assert bool(paid) == (steps > 1)
    await client.disconnect()
    client.previous = previous
    reply = await client.step(20, check=False)
    assert reply.status == 400
    assert reply.error["code"] == "previous_response_not_found"
    check_one_response(await client.step(20))
    assert len(upstream.summaries) == paid


@both_ways
async def test_a_stored_response_can_be_chained_from_on_the_next_connection(start, upstream, transport):
    _, client = await start(transport, store=True)
    previous = (await until_compacted(client, upstream)).response["id"]
    await client.disconnect()
    client.previous = previous
    await client.step(20)
    assert extends(upstream.turns[-1], upstream.turns[-2])


@both_ways
@pytest.mark.parametrize("steps", [1, 12], ids=["short", "compacted"])
@pytest.mark.parametrize("failure", ["refused", "failed"])
async def test_a_failed_turn_evicts_a_response_that_was_not_stored(start, upstream, transport, steps, failure):
    def fail(call):
        raise Refusal("Something broke.", code="server_error", status=500)

    _, client = await start(transport)
    previous = (await client.send(*items.history(steps, STEP))).response["id"]
    if failure == "failed":
        upstream.queue(fail)
        assert not (await client.step(20, check=False)).ok
    else:
        assert not (await client.send(items.function_output({"call_id": "call_unknown"}, "ok"), check=False)).ok
    client.previous = previous
    reply = await client.step(20, check=False)
    assert reply.status == 400
    assert reply.error["code"] == "previous_response_not_found"
    check_one_response(await client.step(20))


@both_ways
async def test_a_failed_turn_evicts_nothing_from_another_lane(connect, transport):
    socket = await connect(transport)
    await socket.create(items.user(TASK), stream_id="a")
    reply = await socket.reply()
    await socket.create(items.function_output({"call_id": "call_unknown"}, "ok"), stream_id="b")
    assert not (await socket.reply()).ok
    await socket.step(reply, stream_id="a")
