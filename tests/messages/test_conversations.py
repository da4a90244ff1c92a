"""Conversations in the Messages API stay valid past the window."""

import pytest

from tests.behaviour.helpers import checkpoint_in
from tests.support.agent import TASK


@pytest.mark.parametrize("transport", ["messages", "messages_plain"])
async def test_a_long_conversation_is_never_refused(start, upstream, transport):
    _, client = await start(transport)
    client.native.environment = "The working directory is /srv/app."
    await client.grow(30, 500)

    assert not upstream.refusals
    assert len({reply.headers["x-foldline-window"] for reply in client.replies}) >= 3
    last = upstream.turns[-1]
    assert checkpoint_in(last) and TASK in last.text and "/srv/app" in last.text
