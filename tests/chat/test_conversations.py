"""Chat conversations go on past the window, on every kind of server."""

import pytest

from foldline.simulator.rules import OverflowRefusal
from tests.support.agent import TASK


@pytest.mark.parametrize("transport", ["chat", "chat_plain", "chat_strict"])
@pytest.mark.parametrize("dialect", [None, "deepseek", "openrouter", "gemini"])
async def test_no_request_is_refused(proxy, upstream, agent, transport, dialect):
    upstream.chat.strict_roles, upstream.chat.reasoning = transport == "chat_strict", dialect
    client = await agent((await proxy(4_000)).url, transport)
    client.native.reasoning = dialect
    for turn in range(3):
        await client.grow(7, 400)
        await client.finish()
        await client.ask(f"Now part {turn}.")
    assert all(isinstance(call.refusal, OverflowRefusal) for call in upstream.refusals)
    assert upstream.summaries
    assert TASK in upstream.turns[-1].text
