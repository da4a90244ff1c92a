"""The API's endpoints, by their paths under its base."""

import re
from collections.abc import Mapping

from foldline.codec import jsonio

CREATE, COMPACT = "responses", "responses/compact"
RESPONSES, CONVERSATIONS, INPUT_ITEMS = "responses", "conversations", "input_items"  # parts of a stored thing's path

_GENERATING = re.compile(r"(.*/)?(completions|responses|messages|runs|batches)|realtime(/.*)?")
_STORES_ONLY = re.compile(r"threads/[^/]+/messages")


def generates(endpoint: str) -> bool:
    """Whether a POST or a WebSocket there makes a model write text."""
    return bool(_GENERATING.fullmatch(endpoint)) and not _STORES_ONLY.fullmatch(endpoint)


def model_in(body: bytes) -> str:
    return jsonio.as_text(jsonio.load_object(body).get("model"))[:200]


def streams(query: Mapping[str, str]) -> bool:
    """Whether a stored response is asked for as a stream."""
    return query.get("stream") == "true"
