"""The API's errors: reading an upstream's, and writing Foldline's in the same shape."""

import re

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_object, as_text
from foldline.errors import ApiError

_PARTED = re.compile(r"Item '([^']{1,200})'.{0,60} provided without its required")
_UNKNOWN_FEATURE = re.compile(
    r"compaction|context_management|Cannot determine type|input\[\d+\]\.type|unknown (input )?item", re.IGNORECASE
)


def error_in(payload: Json) -> Json:
    """The error in a body or an event, nested or flat."""
    nested = payload.get("error") or as_object(payload.get("response")).get("error")
    if isinstance(nested, str):
        return {"message": nested}
    return as_object(nested) or (payload if "message" in payload else {})


def load_answer(status: int, data: bytes) -> Json:
    """The object in an answer's body. A refusal always yields an error, even from a list, plain text or no body."""
    if status < 400:
        return jsonio.load_object(data)
    body = jsonio.load_object(data.strip().removeprefix(b"[").removesuffix(b"]"))  # Gemini sends a list of one
    if error_in(body):
        return body
    return {"error": {"message": data[:2_000].decode(errors="replace") or f"The upstream answered {status}."}}


def lacks_compaction(status: int, error: Json) -> bool:
    """Whether a refusal says that the upstream has no such compaction, rather than that this request was bad."""
    if error.get("code") in ("invalid_encrypted_content", "previous_response_not_found", "model_not_found"):
        return False
    text = f"{error.get('message')} {error.get('param')}"
    unknown = status in (400, 422, 500) and bool(_UNKNOWN_FEATURE.search(text)) and "must be the last" not in text
    return unknown or (status in (404, 405, 501) and "with id" not in text)


def refuses_threshold(status: int, error: Json) -> bool:
    text = f"{error.get('message')} {error.get('param')}"
    return status in (400, 422) and "context_management" in text and "compact_threshold" not in text


def parted_id(error: Json) -> str:
    """The item that an error says was sent without its reasoning, or its follower."""
    match = _PARTED.match(as_text(error.get("message")))
    return match[1] if match else ""


def forgot_previous(error: Json) -> bool:
    return error.get("code") == "previous_response_not_found"


def cause_of(status: int, error: Json) -> str:
    """For logs: an error's message may quote content or a key, so only its code is told."""
    code = as_text(error.get("code")) or as_text(error.get("type"))
    return f"{status} {code}" if re.fullmatch(r"[a-z_]{1,60}", code) else str(status)


def error_object(error: ApiError) -> Json:
    # Clients stop for good at a spent quota, and wait out any other 429.
    kinds = {429: error.code if error.code == "insufficient_quota" else "rate_limit_error", 403: "permission_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


def error_body(error: ApiError) -> bytes:
    return jsonio.dumps({"error": error_object(error)})


def overflow_error() -> ApiError:
    text = "The input is larger than this model's context window, even with its history compacted."
    return ApiError(400, "context_length_exceeded", text, "input")


def previous_not_found(response_id: str) -> ApiError:
    text = f"Previous response with id '{response_id[:200]}' not found."
    return ApiError(400, "previous_response_not_found", text, "previous_response_id")


def bad_compaction_item() -> ApiError:
    text = "A compaction item could not be verified: it is damaged, or was made by a Foldline with another store."
    return ApiError(400, "invalid_encrypted_content", text, "input")
