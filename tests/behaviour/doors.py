"""The ways in. A test that takes `door` runs through each of them."""

from importlib.util import find_spec

import pytest

_DIRECT = (
    *("history", "history_plain", "chain", "conversation", "websocket", "bridged"),
    *("chat", "chat_plain", "chat_strict", "messages", "messages_plain"),
)
_THROUGH_MITMPROXY = ("history", "websocket", "chat", "messages") if find_spec("mitmproxy") else ()
INTERCEPTED = tuple(f"intercepted_{name}" for name in _THROUGH_MITMPROXY)
DOORS = _DIRECT + INTERCEPTED


def format_of(door):
    return next((name for name in ("chat", "messages") if name in door), "responses")


def by_doors(*formats):
    """For a test of something that only these formats have."""
    return pytest.mark.parametrize("door", [door for door in DOORS if format_of(door) in formats], indirect=True)
