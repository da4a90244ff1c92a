"""What a real `foldline serve` logs for each request."""

import json
from itertools import groupby

import pytest

from tests.support.upstream import error_answer


@pytest.mark.parametrize("transport", ["history", "websocket"])
async def test_every_line_of_a_request_carries_its_id_and_no_other_line_has_one(serve, upstream, agent, transport):
    server = await serve("--window", 100_000)
    client = await agent(server.url, transport)
    await client.grow(2, 450)
    upstream.window = 2_000  # the next step overflows, which teaches a limit, and its summary fails
    upstream.intercept = lambda call: error_answer(400) if "x-foldline-purpose" in call.headers else None
    await client.step(1_700)
    await client.request("POST", "/responses", b'{"input":' + b"[" * 9_000 + b"]" * 9_000 + b"}")
    await client.disconnect()
    await server.stop()

    lines = [json.loads(line) for line in server.stderr.read_text().splitlines()]
    runs = [(id, [line["event"] for line in run]) for id, run in groupby(lines, lambda line: line.get("request_id"))]
    assert [events for id, events in runs if not id] == [["listening"], ["stopping"]]
    first, second, overflowing, refused = [events for id, events in runs if id]
    assert first == second == refused == ["request"]
    assert set(overflowing) == {"limit_learned", "producer_failed", "compaction", "request"}
    assert len({id for id, _ in runs if id}) == 4
