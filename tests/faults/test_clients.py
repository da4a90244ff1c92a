"""Clients that leave at each stage, read slowly, retry at once, and race on one conversation."""

import asyncio
import copy
import random
from contextlib import suppress

import pytest
from yarl import URL

from foldline.codec import jsonio
from tests.faults.effort import times
from tests.faults.streams import Gate, encoded, response_events, stream
from tests.support import items
from tests.support.agent import TASK, TRANSPORTS
from tests.support.proxies import eventually
from tests.support.upstream import SUMMARY, tool_loop

WINDOW = 4_000


async def leave(client, step):
    step.cancel()
    with suppress(asyncio.CancelledError):
        await step
    await client.disconnect()


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/files"])
@pytest.mark.parametrize("sent", [0, 30, -5], ids=["nothing", "half the headers", "most of the body"])
@pytest.mark.also_through("intercepted")
async def test_leaving_while_sending(upstream, proxy, agent, path, sent):
    url = URL((await proxy()).url)
    _, writer = await asyncio.open_connection(url.host, url.port)
    body = b'{"model":"test-model","input":"Hello."}'
    writer.write(
        (b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (path.encode(), len(body), body))[:sent]
    )
    await asyncio.sleep(0.02)
    writer.transport.abort()
    await (await agent(str(url))).step()
    assert len(upstream.calls) == 1


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.also_through("intercepted")
@pytest.mark.also_through("workers", transport="conversation")
async def test_leaving_while_the_model_thinks_cancels_its_call(upstream, proxy, agent, transport):
    client = await agent((await proxy()).url, transport)
    await client.step()
    upstream.queue(gate := Gate(tool_loop))
    step = asyncio.create_task(client.step())
    await gate.reached.wait()
    await leave(client, step)
    await eventually(lambda: upstream.turns[-1].cancelled)
    await client.step()


@pytest.mark.also_through("intercepted")
async def test_leaving_mid_stream_cancels_the_call_and_counts_it(upstream, proxy, agent):
    started = await proxy()
    client = await agent(started.url)
    upstream.intercept = lambda call: stream(call, encoded(response_events()[:5]), then="stall") if call.body else None
    async with client.session.post(f"{client.url}/responses", json=client.fields | {"input": "Hello."}) as answer:
        await answer.content.readany()
    await eventually(lambda: upstream.turns[0].cancelled)
    await eventually(lambda: started.store.database.rows("SELECT turns FROM conversations") == [(1,)])


@pytest.mark.parametrize("transport", ["history", "websocket"])
@pytest.mark.also_through("intercepted")
@pytest.mark.also_through("workers", transport="history")
async def test_a_summary_outlives_its_client_and_serves_the_retry(upstream, proxy, agent, transport):
    upstream.summarise = gate = Gate(lambda call: SUMMARY)
    client = await agent((await proxy(window=WINDOW)).url, transport)
    history = items.history(12, 500)
    step = asyncio.create_task(client.send(*history))
    await gate.reached.wait()
    await leave(client, step)
    retry = asyncio.create_task(client.send(*history))
    await asyncio.sleep(0.05)
    gate.open()
    await retry
    assert [call.cancelled for call in upstream.summaries] == [False, False]  # one summary, in two pieces
    assert SUMMARY in upstream.turns[-1].text


@pytest.mark.parametrize("transport", ["history", "chain", "websocket"])
@pytest.mark.also_through("intercepted")
@pytest.mark.also_through("workers", transport="chain")
async def test_leaving_at_random_moments_and_retrying_at_once(upstream, proxy, agent, transport):
    client, rng = await agent((await proxy(window=WINDOW)).url, transport), random.Random(0)
    for _ in range(times(20, 600)):
        step = asyncio.create_task(client.step(500))
        for _ in range(rng.randrange(60)):
            await asyncio.sleep(rng.choice([0, 0, 0, 0.001]))
        await leave(client, step)
        await client.step(500)
        assert TASK in next(call.text for call in upstream.turns if call.response.get("id") == client.previous)
    assert [call for call in upstream.refusals if call.body] == []


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.also_through("intercepted", replicas=1)
@pytest.mark.also_through("workers", replicas=1)
async def test_identical_requests_at_once_share_one_summary(upstream, proxy, agent, replicas):
    urls = [(await proxy(window=WINDOW)).url for _ in range(replicas)]
    clients, history = [await agent(urls[at % replicas]) for at in range(8)], items.history(12, 500)
    replies = await asyncio.gather(*(client.send(*history) for client in clients))
    assert len(upstream.summaries) == 2  # its two pieces
    assert len({reply.headers["x-foldline-window"] for reply in replies}) == 1
    await asyncio.gather(*(client.step() for client in clients))


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("transport", ["history", "chain"])
@pytest.mark.also_through("workers", transport="chain", replicas=1)
async def test_racing_branches_see_nothing_of_each_other(upstream, proxy, agent, transport, replicas):
    upstream.summarise = lambda call: (
        " ".join({word for word in call.text.split() if word.startswith("branch_")}) or "-"
    )
    urls, rng = [(await proxy(window=WINDOW)).url for _ in range(replicas)], random.Random(0)
    trunk = await agent(urls[0], transport)
    await trunk.grow(6, 500)

    async def branch(name):
        client = await agent("", transport, headers={"x-branch": name})
        client.history, client.previous = copy.deepcopy(trunk.history), trunk.previous
        for step in range(times(8, 100)):
            client.url = rng.choice(urls)
            await client.step(output=f"{name} {items.filler(500, step)}")

    names = [f"branch_{letter}" for letter in "abc"]
    await asyncio.gather(*map(branch, names))
    for call in upstream.turns[6:]:
        assert [name for name in names if name in call.text] == [call.headers["x-branch"]]
    assert upstream.refusals == []


@pytest.mark.also_through("intercepted")
async def test_a_slow_reader_holds_back_the_upstream_and_nobody_else(upstream, proxy, agent):
    every, written, enough = response_events(), [], asyncio.Event()
    delta = encoded([every[3] | {"delta": "x" * 100_000}])
    most = 1_500  # the kernel may buffer tens of megabytes at each hop

    async def flood(call):
        answer = await stream(call, encoded(every[:3]))
        while len(written) < most and not enough.is_set():
            written.append(await answer.write(delta))
        await answer.write(encoded(every[-1:]))
        return answer

    started = await proxy()
    slow, other = await agent(started.url), await agent(started.url)
    upstream.intercept = lambda call: flood(call) if call.body.get("input") == "Flood." else None
    async with slow.session.post(f"{slow.url}/responses", json=slow.fields | {"input": "Flood."}) as answer:
        seen = -1
        while seen < (seen := len(written)):
            await other.grow(10, 10)
        assert 0 < seen < most
        enough.set()
        assert await answer.read() == encoded(every[:3]) + delta * len(written) + encoded(every[-1:])


@pytest.mark.also_through("intercepted")
async def test_bad_frames_are_refused_and_the_socket_goes_on(proxy, agent):
    client = await agent((await proxy()).url, "websocket")
    await client.step()
    bad = [b"", b"[]", b"\xff", b'{"type":7}', b'{"type":"response.create"', b'{"type":"response.create","x":"\xff"}']
    for frame in bad:
        await client._socket.send_bytes(frame)
        assert jsonio.loads((await client._socket.receive_str()).encode())["error"]["code"] == "invalid_frame"
    await client.step()
