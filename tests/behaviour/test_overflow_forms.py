"""An overflow is healed unseen, whatever form of body tells of it."""

import json

import pytest
from aiohttp import web

from tests.behaviour.helpers import WINDOW, checkpoint_in, policy
from tests.support import items

CLAUDE = {"error": {"message": f"prompt is too long: 6000 tokens > {WINDOW} maximum"}}
BODIES = {
    "bedrock": {
        "error": {"code": "validation_error", "message": f"prompt tokens (6000) exceed model maximum ({WINDOW})"}
    },
    "list": [
        {"error": {"message": f"input token count (6000) exceeds the maximum number of tokens allowed ({WINDOW})"}}
    ],
    "nested": {"error": {"message": "Provider returned error", "metadata": {"raw": json.dumps(CLAUDE)}}},
    "string": {"error": f"This model's maximum prompt length is {WINDOW}"},
    "detail": {"detail": "Prompt too long"},
}


@pytest.mark.parametrize("transport", ["history", "bridged"])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
async def test_the_client_never_sees_the_refusal(start, upstream, transport, body):
    def refuse(call):
        too_long = "input" in call.body and items.input_tokens(call.body) > WINDOW
        return web.json_response(body, status=400) if too_long else None

    _, client = await start(transport, 100_000, policy())
    upstream.intercept = refuse
    await client.send(*items.history(12, 450))
    assert checkpoint_in(upstream.turns[-1])
