"""Large bodies through a real process that has little memory."""

import base64
import json
import random
import resource

import pytest

from tests.faults.checks import assert_clear_error
from tests.support import items

MEBIBYTE = 1 << 20


@pytest.fixture
async def server(upstream, serve, agent):
    """Afterwards, the proxy must still serve."""
    server = await serve("--window", 8_000)
    server.limit(resource.RLIMIT_CORE, 0)
    await (await agent(server.url)).step()
    yield server
    await (await agent(server.url)).step()


def with_file(mebibytes):
    part = b'{"type":"input_file","filename":"a.pdf","file_data":"data:application/pdf;base64,%b"}'
    return b'{"model":"test-model","input":[{"role":"user","content":[%b]}]}' % (part % (b"A" * mebibytes * MEBIBYTE))


async def test_a_file_of_64_mebibytes_is_served_in_a_gibibyte(upstream, server, agent):
    server.limit(resource.RLIMIT_DATA, 1 << 30)
    reply = await (await agent(server.url)).request("POST", "/responses", with_file(64))
    assert reply.ok and reply.headers["x-foldline-window"] == "0"


@pytest.mark.parametrize("cap", [400, 640], ids=["to receive", "to read"])
async def test_what_cannot_be_held_is_refused(upstream, server, agent, cap):
    server.limit(resource.RLIMIT_DATA, cap * MEBIBYTE)
    calls = len(upstream.calls)
    reply = await (await agent(server.url)).request("POST", "/responses", with_file(250))
    assert_clear_error(reply, "request_too_large", 413)
    assert "memory" in reply.error["message"] and len(upstream.calls) == calls


async def test_a_history_of_280_screenshots_is_compacted_and_goes_on(upstream, server, agent):
    server.limit(resource.RLIMIT_DATA, 1 << 30)
    opening = items.image(1_000, 700)["image_url"].rstrip("=")
    url = opening[: len(opening) - 2] + base64.b64encode(random.Random(0).randbytes(375_000)).decode()
    url += "A" * (-len(url.partition(",")[2]) % 4)
    history, client = [json.dumps(items.user("Book a table.")).encode()], await agent(server.url)
    for screenshots in (280, 1):
        for _ in range(screenshots):
            call = items.function_call("shell", command="screenshot") | {"id": None}
            output = json.dumps(items.function_output(call, [{"type": "input_image", "image_url": "%b"}])).encode()
            history += [json.dumps(call).encode(), output % url.encode()]
        body = b'{"model":"test-model","store":false,"input":[%b]}' % b",".join(history)
        reply = await client.request("POST", "/responses", body)
        assert len(body) > 128 * MEBIBYTE and reply.ok and reply.headers["x-foldline-window"] != "0"
        assert upstream.calls[-1].items[-1]["call_id"] == call["call_id"] and len(upstream.calls[-1].items) < 30
