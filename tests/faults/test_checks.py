"""The check that ends every test can see what it looks for."""

import asyncio

import pytest

from tests.faults import checks
from tests.faults.streams import Gate
from tests.support.upstream import tool_loop


async def test_a_request_in_flight_shows_as_a_task_and_as_sockets(upstream, proxy, agent, aftermath):
    client, sockets = await agent((await proxy()).url), checks.open_sockets()
    upstream.queue(gate := Gate(tool_loop))
    step = asyncio.create_task(client.step())
    await gate.reached.wait()
    assert checks.own_tasks() - aftermath.tasks
    assert len(checks.open_sockets() - sockets) == 4  # both ends of two connections
    gate.open()
    await step


@pytest.mark.parametrize("way", ["workers"])
async def test_two_workers_take_a_clients_requests_in_turn(upstream, proxy, agent):
    await (await agent((await proxy()).url, "history_plain")).grow(4)
    first, second, third, fourth = (turn.request.transport for turn in upstream.turns)  # each keeps its own open
    assert first is third and second is fourth and first is not second
