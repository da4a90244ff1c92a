"""Which histories the Responses API refuses, and in which words. Unknown item types and fields pass."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from foldline.codec.jsonio import Json
from foldline.simulator.shapes import DEFAULT_FAMILY, ID_PREFIXES, sealed_by, type_of

_CLIENT_TOOLS = ("function", "custom_tool", "computer", "shell", "local_shell", "apply_patch", "clock")
_BETA_TOOLS = ("video_read", "video_metadata", "multi_agent")
CALL_OF = {f"{tool}_call_output": f"{tool}_call" for tool in _CLIENT_TOOLS + _BETA_TOOLS} | {
    "tool_search_output": "tool_search_call",
    "program_output": "program",
    "mcp_approval_response": "mcp_approval_request",
}
CALLS = frozenset(CALL_OF.values())


class Refusal(Exception):
    """An error in the API's shape. `fields` add to it, or replace its `type`."""

    def __init__(
        self,
        message: str,
        *,
        code: str | int | None = None,
        param: str | None = "input",
        status: int = 400,
        **fields: Any,
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.error: Json = {"message": message, "type": "invalid_request_error", "param": param, "code": code, **fields}


class OverflowRefusal(Refusal):
    """The input is larger than the model's window."""


def overflow() -> OverflowRefusal:
    message = "Your input exceeds the context window of this model. Please adjust your input and try again."
    return OverflowRefusal(message, code="context_length_exceeded")


def not_stored(item_id: object) -> Refusal:
    return Refusal(f"Item with id '{item_id}' not found. Items are not persisted when `store` is set to false.")


def written_by_model(item: Json) -> bool:
    kind = type_of(item)
    if kind == "message":
        return item.get("role") == "assistant"
    return kind in CALLS or kind.endswith("_call") or kind in ("reasoning", "mcp_list_tools")


def check_items(
    items: Sequence[Any],
    *,
    followers: Mapping[str, str] | None = None,
    stored: Mapping[str, Json] | None = None,
    family: str | None = DEFAULT_FAMILY,
) -> list[Json]:
    """Raise the API's refusal of `items`, or return them with their references resolved.

    `followers` maps each reasoning item's id to the id of the item that the model wrote next, and `stored` has the
    items that the API stored. With `family` None, any encrypted content passes.
    """
    stored = stored or {}
    resolved = [_resolved(at, item, stored) for at, item in enumerate(items)]
    _check_ids(resolved)
    _check_order(resolved)
    _check_pairs(resolved)
    _check_reasoning(resolved, followers or {}, stored)
    if family is not None:
        _check_encrypted(resolved, family)
    return resolved


def _resolved(at: int, item: object, stored: Mapping[str, Json]) -> Json:
    if not isinstance(item, dict):
        raise Refusal(f"Invalid type for 'input[{at}]': expected an input item.", code="invalid_type")
    if type_of(item) == "item_reference":
        if str(item.get("id")) not in stored:
            raise not_stored(item.get("id"))
        return stored[item["id"]]
    if type_of(item) == "message":
        _check_message(at, item)
    return item


def _check_message(at: int, item: Json) -> None:
    role, content = item.get("role"), item.get("content")
    if role not in ("user", "assistant", "system", "developer") or not isinstance(content, str | list):
        raise Refusal(f"Invalid 'input[{at}]': a message needs a role and content.", code="invalid_value")
    wrong = "input_text" if role == "assistant" else "output_text"
    if isinstance(content, list) and any(isinstance(part, dict) and part.get("type") == wrong for part in content):
        raise Refusal(f"Invalid value: '{wrong}'.", code="invalid_value", param=f"input[{at}].content")


def _check_ids(items: list[Json]) -> None:
    seen = set()
    for at, item in enumerate(items):
        item_id, kind = item.get("id"), type_of(item)
        if item_id is None or kind == "local_shell_call_output":  # there the id names the call
            continue
        prefix = ID_PREFIXES.get(kind, "")
        if not isinstance(item_id, str) or not item_id.startswith(prefix):
            message = f"Invalid 'input[{at}].id': '{item_id}'. Expected an ID that begins with '{prefix}'."
            raise Refusal(message, code="invalid_value", param=f"input[{at}].id")
        if item_id in seen:
            advice = "Remove duplicate items from your input and try again."
            raise Refusal(f"Duplicate item found with id {item_id}. {advice}")
        seen.add(item_id)


def _check_order(items: list[Json]) -> None:
    for kind, after in pairwise(map(type_of, items)):
        if kind == "compaction_trigger":
            raise Refusal("An item of type 'compaction_trigger' must be the last input item.")
        if kind == after == "configuration_update":
            raise Refusal("Items of type 'configuration_update' must not be adjacent.")


def _pair_id(item: Json) -> str | None:
    kind = type_of(item)
    if kind == "mcp_approval_response":
        return str(item.get("approval_request_id"))
    named_by_id = kind in ("mcp_approval_request", "local_shell_call_output")
    found = item.get("call_id") or (item.get("id") if named_by_id else None)
    return None if found is None else str(found)


def _check_pairs(items: list[Json]) -> None:
    unanswered: Counter[tuple[str, str | None]] = Counter()  # calls with no id share a key, and so pair by order
    may_wait: set[tuple[str, str | None]] = set()
    for item in items:
        kind, pair_id = type_of(item), _pair_id(item)
        if parent := _parent(item):
            if parent not in unanswered:
                raise Refusal(f"Item of type '{kind}' was provided without its '{parent[0]}' item: '{parent[1]}'.")
            if parent[0] == "program":  # it is paused until its own calls are answered
                may_wait.add(parent)
        if kind in CALLS:
            unanswered[kind, pair_id] += 1
            if item.get("async") is True:
                may_wait.add((kind, pair_id))
        elif kind in CALL_OF and not (kind == "function_call_output" and pair_id is None):
            if not unanswered[CALL_OF[kind], pair_id]:
                raise Refusal(f"No tool call found for {kind.replace('_', ' ')} with call_id {pair_id}.")
            unanswered[CALL_OF[kind], pair_id] -= 1
    for kind, pair_id in +unanswered:
        if (kind, pair_id) not in may_wait:
            raise Refusal(f"No tool output found for {kind.replace('_', ' ')} {pair_id}.")


def _parent(item: Json) -> tuple[str, str] | None:
    """The earlier item that this one points back to."""
    if isinstance(caller := item.get("caller"), dict) and caller.get("caller_id"):
        return "program", str(caller["caller_id"])
    if type_of(item) == "mcp_call" and item.get("approval_request_id"):
        return "mcp_approval_request", str(item["approval_request_id"])
    return None


def _check_reasoning(items: list[Json], followers: Mapping[str, str], stored: Mapping[str, Json]) -> None:
    leaders = {follower: leader for leader, follower in followers.items()}
    padded: list[Json] = [{}, *items, {}]
    for before, item, after in zip(padded, items, padded[2:], strict=False):
        item_id, kind = item.get("id") or "", type_of(item)
        if kind == "reasoning" and item_id:
            if not (item.get("encrypted_content") or item.get("content") or item_id in stored):
                raise not_stored(item_id)
            if not (written_by_model(after) and after.get("id") and followers.get(item_id, after["id"]) == after["id"]):
                raise Refusal(f"Item '{item_id}' of type 'reasoning' was provided without its required following item.")
        if written_by_model(item) and item_id in leaders and before.get("id") != leaders[item_id]:
            required = f"its required 'reasoning' item: '{leaders[item_id]}'"
            raise Refusal(f"Item '{item_id}' of type '{kind}' was provided without {required}.")


def _check_encrypted(items: list[Json], family: str) -> None:
    for item in items:
        kind, blob = type_of(item), item.get("encrypted_content")
        # Another family's reasoning is dropped in silence, but its compaction can't be.
        foreign = kind == "compaction" and sealed_by(blob) != family
        if foreign or (kind == "reasoning" and blob and sealed_by(blob) is None):
            message = f"The encrypted content for item {item.get('id')} could not be verified."
            raise Refusal(message, code="invalid_encrypted_content", param=None)
