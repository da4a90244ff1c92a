"""The refusals that only the Responses API has."""

import re

from foldline.codec.jsonio import Json, as_text
from foldline.errors import ApiError

_PARTED = re.compile(r"Item '([^']{1,200})'.{0,60} provided without its required")
_UNKNOWN_FEATURE = re.compile(
    r"compaction|context_management|Cannot determine type|input\[\d+\]\.type|unknown (input )?item", re.IGNORECASE
)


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


def missing_model() -> ApiError:
    return ApiError(400, "missing_required_parameter", "Missing required parameter: 'model'.", "model")


def previous_not_found(response_id: str) -> ApiError:
    text = f"Previous response with id '{response_id[:200]}' not found."
    return ApiError(400, "previous_response_not_found", text, "previous_response_id")


def bad_compaction_item() -> ApiError:
    text = "A compaction item could not be verified: it is damaged, or was made by a Foldline with another store."
    return ApiError(400, "invalid_encrypted_content", text, "input")
