"""Credentials inside tool definitions, such as an `mcp` tool's. They must reach the upstream, and never the store."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.formats.items import Item

AnyItem = TypeVar("AnyItem", bound=Item)

_SECRET_FIELDS = ("authorization", "headers", "domain_secrets")
_HOLDERS = ("additional_tools", "tool_search_output", "configuration_update")
_MARKS = (b'"mcp"', b'"domain_secrets"')
_URL = re.compile(r"(\w+://)(?:[^/?#]*@)?([^/?#]*)")  # its scheme, and its host with any port


def may_hold_secrets(item: Item) -> bool:
    return item.type in _HOLDERS and any(mark in item.raw for mark in _MARKS)


def named_secrets(tools: object) -> list[tuple[str, str]]:
    """Each header or secret in a list of tools, with its name."""
    found: list[tuple[str, object]] = []
    for tool in _secret_tools(tools):
        policy = as_object(as_object(tool.get("environment")).get("network_policy"))
        found += [("authorization", tool.get("authorization")), *as_object(tool.get("headers")).items()]
        found += [("secret", as_object(each).get("value")) for each in as_list(policy.get("domain_secrets"))]
    return [(name, as_text(value)) for name, value in found]


def tools_without_secrets(tools: object) -> Any:
    return _map_tools(tools, _stripped)


def without_secrets(item: AnyItem) -> AnyItem:
    return _with_tools(item, _stripped) if may_hold_secrets(item) else item


def lacks_secrets(stored: Item) -> bool:
    """Whether an item out of the store may have had credentials taken out of it."""
    return stored.is_redacted and stored.type in _HOLDERS and bool(_secret_tools(stored.value.get("tools")))


def with_secrets(stored: list[Item], history: Sequence[Item]) -> list[Item]:
    """Items out of the store, with each tool as the client's history last defined it."""
    if not any(item.type in _HOLDERS for item in stored):
        return stored
    holders = filter(may_hold_secrets, history)
    latest = {_name(tool): tool for item in holders for tool in _secret_tools(item.value.get("tools"))}
    return [
        _with_tools(item, lambda tool: latest.get(_name(tool), tool)) if item.type in _HOLDERS else item
        for item in stored
    ]


def _name(tool: Json) -> tuple[str, str]:
    return as_text(tool.get("type")), as_text(tool.get("server_label"))


def _secret_tools(tools: object) -> list[Json]:
    found: list[Json] = []

    def note(tool: Json) -> Json:
        found.append(tool)
        return tool

    _map_tools(tools, note)
    return found


def _with_tools(item: AnyItem, change: Callable[[Json], Json]) -> AnyItem:
    tools = item.value.get("tools")
    changed = _map_tools(tools, change)
    if changed == tools:
        return item
    edited = item.edited(tools=changed)
    if item.is_redacted:  # the digests after it depend on the fingerprint that it was stored with
        edited.fingerprint, edited.is_redacted = item.fingerprint, True
    return edited


def _map_tools(value: Any, change: Callable[[Json], Json]) -> Any:
    """Applies `change` to each tool of a type that can hold a credential, however the tools are grouped."""
    if isinstance(value, list):
        return [_map_tools(part, change) for part in value]
    if not isinstance(value, dict) or value.get("type") in ("function", "custom"):
        return value
    if value.get("type") in ("mcp", "shell"):
        return change(value)
    return {name: _map_tools(part, change) for name, part in value.items()}


def _stripped(fields: Json) -> Json:
    kept = {
        name: _stripped(part) if isinstance(part, dict) else part
        for name, part in fields.items()
        if name not in _SECRET_FIELDS
    }
    if url := as_text(kept.get("server_url")):  # servers take their key in the path, the query or before the host
        parts = _URL.match(url)
        kept["server_url"] = parts[1] + parts[2] if parts else ""
    return kept
