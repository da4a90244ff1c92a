"""Read a request's path: the upstream that it addresses, the endpoint there, and the wire format that this speaks."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from foldline.context.clients import CHATGPT_BASE
from foldline.errors import ApiError
from foldline.formats.protocols import Format
from foldline.formats.registry import FORMATS
from foldline.upstream.client import Upstream
from foldline.upstream.router import Router

_BASE = re.compile(rf"(?:/(?P<name>[\w-]{{1,40}}))??/v1/+|{CHATGPT_BASE}/+|(?P<azure>/openai)/+")
_SEPARATORS = re.compile(r"[/\\]+")
_BY_PATH = {format.path: format for format in FORMATS.values()}


class Address(NamedTuple):
    """Where a request goes."""

    upstream: Upstream
    path: str  # under the upstream's base, as the client spelled it
    parts: Sequence[str]  # of the path, as the upstream will read it, so that no spelling slips past policy
    endpoint: str  # those parts joined, in lower case

    @property
    def format(self) -> Format | None:
        """Set if the endpoint is one that Foldline compacts. Azure puts a deployment's name ahead of it."""
        is_deployment = self.endpoint.startswith("deployments/")
        return _BY_PATH.get(self.endpoint.split("/", 2)[-1] if is_deployment else self.endpoint)


def address_of(raw_path: str, headers: Mapping[str, str], router: Router) -> Address:
    base, path, parts, endpoint = _read_path(raw_path)
    upstream = router.anthropic if speaks_anthropic(endpoint, headers) else router.default
    azure_root = upstream.base.raw_path.rstrip("/").removesuffix("/v1")
    if base["name"] and (named := router.named(base["name"])):
        upstream = named
    elif (base["azure"] or base["name"] == "openai") and azure_root.endswith("/openai"):
        # Azure's SDKs add `/openai` themselves, and put deployments beside `/v1`, not under it.
        path = f"{azure_root}/{path}" if base["azure"] else path
    elif base["name"] or base["azure"]:
        raise _not_served()
    return Address(upstream, path, parts, endpoint)


@lru_cache(64)
def _read_path(raw_path: str) -> tuple[re.Match[str], str, Sequence[str], str]:
    if not (base := _BASE.match(raw_path)):
        raise _not_served()
    path = raw_path[base.end() :]
    parts = tuple(part for part in _SEPARATORS.split(unquote(path)) if part not in ("", "."))
    if ".." in parts:
        raise ApiError(400, "invalid_path", "A path may not hold '..'.")
    return base, path, parts, "/".join(parts).lower()


def speaks_anthropic(path: str, headers: Mapping[str, str]) -> bool:
    """Its clients also list models and upload files, and their key must not go to another provider then."""
    return "anthropic-version" in headers or path.removesuffix("/count_tokens").rpartition("v1/")[2] == "messages"


def _not_served() -> ApiError:
    return ApiError(404, "unknown_url", "Foldline serves the API under /v1. End the base URL with it.")
