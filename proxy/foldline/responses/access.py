"""Ask the upstream whether a caller may use a response that was made under another credential."""

import secrets

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.formats.errors import error_in
from foldline.formats.responses import endpoints, failures
from foldline.formats.responses.outcome import ResponsesOutcome
from foldline.responses.listing import response_path
from foldline.upstream.caller import Caller


async def may_use(caller: Caller, response_id: str, model: str) -> bool:
    status, shown = await caller.fetch(response_path(response_id))
    if status not in (404, 405) or "error" in shown:
        return ResponsesOutcome.of_body(status, shown).id == response_id
    # It has no such endpoint. So it is sent a result that answers no call, which it refuses without generating.
    # It must object to an unknown response first, and to that result only once it has loaded this one.
    call_id = f"call_{secrets.token_hex(12)}"
    if not failures.forgot_previous(await _objection(caller, model, f"resp_{secrets.token_hex(24)}", call_id)):
        return False
    return call_id in str(await _objection(caller, model, response_id, call_id))


async def _objection(caller: Caller, model: str, previous: str, call_id: str) -> Json:
    result = {"type": "function_call_output", "call_id": call_id, "output": ""}
    body = {"model": model, "previous_response_id": previous, "input": [result], "max_output_tokens": 16}
    _, answer = await caller.fetch(endpoints.RESPONSES, body=jsonio.dumps(body | {"store": False}))
    return error_in(answer)
