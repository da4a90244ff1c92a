"""Which headers pass the proxy, and which go with a call of Foldline's own."""

from collections.abc import Mapping

from multidict import CIMultiDict, MultiMapping

from foldline.formats.responses.models import LITE_HEADER
from foldline.state.ports import Caller, Headers

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "trailer"}
    | {"transfer-encoding", "upgrade", "host", "content-length", "expect"}
)
_OWN_PREFIXES = ("x-foldline-", "sec-websocket-")
_NOT_FOR_OWN_CALLS = ("content-encoding", "idempotency-key", "x-client-request-id", "openai-beta", "accept")


def relayed(headers: Mapping[str, str]) -> Headers:
    """The headers that pass a proxy, in either direction."""
    passing = CIMultiDict(headers)
    named = passing.get("connection", "").lower().replace(" ", "").split(",")
    for name in map(str.lower, headers):
        if name in _HOP_BY_HOP or name in named or name.startswith(_OWN_PREFIXES):
            passing.popall(name, None)
    return passing


def caller_of(headers: MultiMapping[str], query: str) -> Caller:
    return Caller(relayed(headers), query, headers)


def with_lite_mark(headers: Headers, mark: str) -> Headers:
    headers.popall(LITE_HEADER, None)
    if mark:
        headers[LITE_HEADER] = mark
    return headers


def own_call_headers(caller: Caller) -> Headers:
    headers = caller.headers.copy()
    for name in _NOT_FOR_OWN_CALLS:
        headers.popall(name, None)
    headers["content-type"] = "application/json"
    return headers
