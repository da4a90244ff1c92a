"""Errors as the APIs write them: an object with a message, and perhaps a type, a code and a parameter."""

import re

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_object, as_text
from foldline.errors import ApiError

TOO_LARGE = "The input is larger than this model's context window, even with its history compacted."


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
    """In OpenAI's shape."""
    return jsonio.dumps({"error": error_object(error)})
