"""Which headers pass the proxy, and which go with a call of Foldline's own."""

import re
from collections.abc import Mapping

from multidict import CIMultiDict

Headers = CIMultiDict[str]

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "trailer"}
    | {"transfer-encoding", "upgrade", "host", "content-length", "expect"}
)
_OWN_PREFIXES = ("x-foldline-", "sec-websocket-")
_NOT_FOR_OWN_CALLS = ("content-encoding", "idempotency-key", "x-client-request-id", "openai-beta", "accept")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


def relayed(headers: Mapping[str, str]) -> Headers:
    """The headers that pass a proxy, in either direction."""
    passing = CIMultiDict(headers)
    named = passing.get("connection", "").lower().replace(" ", "").split(",")
    for name in map(str.lower, headers):
        if name in _HOP_BY_HOP or name in named or name.startswith(_OWN_PREFIXES):
            passing.popall(name, None)
    return passing


def blank_controls(value: str) -> str:
    """An upstream may send a control character in a header, but aiohttp refuses to write one."""
    return _CONTROL.sub(" ", value)


def own_call_headers(sent: Headers, changes: Mapping[str, str]) -> Headers:
    """The client's, with `changes`. An empty value removes a header."""
    headers = sent.copy()
    for name in (*_NOT_FOR_OWN_CALLS, *changes):
        headers.popall(name, None)
    headers.update({"content-type": "application/json"} | {name: value for name, value in changes.items() if value})
    return headers
