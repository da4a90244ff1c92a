"""Items that go on governing after their step is folded: tool definitions, settings, open calls, opaque memory."""

from collections.abc import Sequence

from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.formats import steps
from foldline.formats.items import Item, Kind, total_tokens
from foldline.formats.responses.items import message
from foldline.formats.responses.toolsets import Toolset

_GOVERNING = {"tool_search_call", "tool_search_output", "additional_tools", "configuration_update", "mcp_list_tools"}
_SETTINGS = ("reasoning", "text")
_UNLOADED = (
    "[Foldline: some tools that earlier tool searches loaded were unloaded to make room. "
    "If a tool that you need is missing, search for it again.]"
)


def governing(folded: Sequence[Item], tool_budget: int) -> list[Item]:
    """What a replacement must carry from `folded`, in its order. Searches get `tool_budget` tokens, newest first."""
    items = [item for item in folded if item.type in _GOVERNING or item.kind is Kind.COMPACTION]
    in_force, calls = _InForce(tool_budget), _search_calls(items)
    groups = [in_force.part_of(items[at], calls.get(at)) for at in reversed(range(len(items)))]
    kept = [item for group in reversed(groups) for item in group]
    notice = [message(_UNLOADED, "developer")] if in_force.tools.unloaded else []
    return _apart(kept) + notice + steps.open_async_calls(folded)


class _InForce:
    """Takes a history's items newest first, and gives what no later item has overruled."""

    def __init__(self, tool_budget: int) -> None:
        self.tools = Toolset(tool_budget)
        self._settled: set[object] = set()

    def part_of(self, item: Item, call: Item | None) -> list[Item]:
        if item.type == "tool_search_output":
            return self._search(steps.detached([call]) if call else [], item)
        if item.type == "additional_tools":
            tools = self.tools.declared(as_list(item.value.get("tools")))
            return [_with(item, {"tools": tools})] if tools else []
        if item.type == "configuration_update":
            return self._update(item)
        if item.type == "mcp_list_tools":
            return [item] if self._settles({(item.type, as_text(item.value.get("server_label")))}) else []
        return [item] if item.kind is Kind.COMPACTION and self._settles({item.type}) else []

    def _search(self, call: list[Item], result: Item) -> list[Item]:
        overhead = total_tokens([*call, result.edited(tools=[])])
        tools = self.tools.loaded(as_list(result.value.get("tools")), overhead)
        return [*call, _with(result, {"tools": tools})] if tools else []

    def _update(self, item: Item) -> list[Item]:
        fields = item.value
        left = {"tools": self.tools.updated(as_object(fields.get("tools"))) or None}
        for name in _SETTINGS:
            subjects: set[object] = {(name, key) for key in as_object(fields.get(name))}
            left[name] = fields[name] if self._settles(subjects) else None
        return [_with(item, left)] if any(left.values()) else []

    def _settles(self, subjects: set[object]) -> bool:
        """Whether this is the last word on any of `subjects`."""
        is_last = not subjects <= self._settled
        self._settled |= subjects
        return is_last


def _search_calls(items: Sequence[Item]) -> dict[int, Item]:
    """The call that each search result answers, by the result's position."""
    latest: dict[str, Item] = {}
    calls: dict[int, Item] = {}
    for at, item in enumerate(items):
        if item.type == "tool_search_call":
            latest[item.call_id] = item
        elif item.type == "tool_search_output" and item.call_id in latest:
            calls[at] = latest[item.call_id]
    return calls


def _with(item: Item, fields: Json) -> Item:
    """An item that changes loses its id, by which the upstream could find the original."""
    value = item.value
    changes = {name: field for name, field in fields.items() if field != value.get(name)}
    return item.edited(id=None, **changes) if changes else item


def _apart(items: list[Item]) -> list[Item]:
    """The API refuses two configuration updates in a row."""
    spaced: list[Item] = []
    for item in items:
        spaced.append(item)
        if item.type == "configuration_update":
            spaced.append(message("[Foldline: the settings above were changed in steps that are now folded.]"))
    return spaced
