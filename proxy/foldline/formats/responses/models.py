"""What a model's name says about the rules that its requests follow."""

import re
from collections.abc import Mapping

from foldline.codec.jsonio import Json, as_object, as_text

LITE_HEADER = "x-openai-internal-codex-responses-lite"
_LITE_IN_FRAME = "ws_request_header_x_openai_internal_codex_responses_lite"
_GPT = re.compile(r"\bgpt-(\d{1,2})(?:\.(\d{1,2}))?\b")


def _gpt_version(model: str) -> tuple[int, int]:
    match = _GPT.search(model.lower())
    return (int(match[1]), int(match[2] or 0)) if match and match[1] != "35" else (0, 0)


def takes_configuration_updates(model: str) -> bool:
    return _gpt_version(model) >= (6, 0)


def speaks_lite(model: str) -> bool:
    """Responses Lite is the dialect that Codex uses with newer models."""
    return _gpt_version(model) >= (5, 6)


def lite_mark(fields: Json, headers: Mapping[str, str]) -> str:
    """The Lite header's value. A WebSocket frame has no headers, so it carries the mark in its body."""
    mark = as_text(as_object(fields.get("client_metadata")).get(_LITE_IN_FRAME)) or headers.get(LITE_HEADER, "")
    return mark if mark.isascii() and mark.isprintable() else ""
