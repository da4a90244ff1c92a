"""Errors in Anthropic's shape."""

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_text
from foldline.errors import ApiError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def error_body(error: ApiError) -> bytes:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return jsonio.dumps({"type": "error", "error": {"type": kind, "message": error.message, "code": error.code}})


def error_event(error: Json) -> Json:
    """From an error of the upstream's, or one of Foldline's in OpenAI's shape."""
    kind = as_text(error.get("type"))
    is_known = kind in (*_TYPES.values(), "invalid_request_error", "billing_error")
    return {"type": "error", "error": error | {"type": kind if is_known else "api_error"}}
