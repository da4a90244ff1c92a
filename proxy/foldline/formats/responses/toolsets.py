"""Thin out the items that define tools or switch them, so that they grow with the tools and not with the history.

Invariants: the latest definition of each tool stays, unless a search loaded it and the budget is spent. So does the
last word on whether a tool is switched on, after the definition that it refers to.
"""

from collections.abc import Callable
from typing import Any

from foldline.codec import jsonio, tokens
from foldline.codec.jsonio import Json, as_list, as_object, as_text

ToolName = tuple[str, str]  # its namespace or server, and its name there; either may be empty


class Toolset:
    """What is known of the tools so far, in a walk through a history from its newest item to its oldest."""

    def __init__(self, budget: int) -> None:
        self.unloaded = False  # some tool that a search loaded found no room
        self._room = budget
        self._defined: set[tuple[str, ToolName]] = set()  # by type of item: a search loads what another declares
        self._switched: set[ToolName] = set()
        self._referred_to: set[ToolName] = set()  # still in need of a definition
        self._replaced = False

    def declared(self, tools: list[Any]) -> list[Any]:
        """What stays of `additional_tools`. The model has no way to get one back, so no budget applies."""
        return _thinned(tools, lambda name, _: self._is_latest("declared", name) | self._is_referred_to(name))

    def loaded(self, tools: list[Any], overhead: int) -> list[Any]:
        """What stays of a search's result. `overhead` is what the search costs beside its tools."""

        def stays(name: ToolName, alone: object) -> bool:
            nonlocal overhead
            latest, needed = self._is_latest("loaded", name), self._is_referred_to(name)
            if not (latest or needed):
                return False
            size = overhead + tokens.count(jsonio.dumps(alone).decode())
            if size > self._room and not needed:
                self.unloaded = True
                return False
            self._room, overhead = self._room - size, 0
            return True

        return _thinned(tools, stays)

    def updated(self, update: Json) -> Json:
        """What stays of the `tools` of a configuration update."""
        kept: Json = {}
        for action, entries in update.items():
            if action not in ("add", "remove", "replace"):
                kept[action] = entries
                continue
            thin = self._switch if action == "remove" else self._entry
            left = [each for entry in as_list(entries) for each in thin(entry)]
            is_last_replacement = action == "replace" and isinstance(entries, list) and not self._replaced
            if left or is_last_replacement:  # an empty one clears all tools
                kept[action] = left
            self._replaced |= is_last_replacement
        return kept

    def _entry(self, entry: Any) -> list[Any]:
        fields = as_object(entry)
        if "reference" in fields:
            return [entry] if self._switch(fields["reference"]) else []
        if "definition" in fields:
            return [fields | {"definition": tool} for tool in _thinned([fields["definition"]], self._added)]
        return _thinned([entry], self._added)

    def _added(self, name: ToolName, _: object) -> bool:
        self._switched.add(name)
        return self._is_latest("added", name) | self._is_referred_to(name)

    def _switch(self, reference: Any) -> list[Any]:
        name = _name_of(reference)
        if self._replaced or name in self._switched:
            return []
        self._switched.add(name)
        self._referred_to.add(name)
        return [reference]

    def _is_latest(self, source: str, name: ToolName) -> bool:
        is_new = (source, name) not in self._defined
        self._defined.add((source, name))
        return is_new

    def _is_referred_to(self, name: ToolName) -> bool:
        met = self._referred_to & {name, (name[0], "")}
        self._referred_to -= met
        return bool(met)


def _thinned(tools: list[Any], stays: Callable[[ToolName, object], bool]) -> list[Any]:
    """The tools that stay. Those of a namespace are judged one by one, and the first to stay brings it along."""
    kept: list[Any] = []
    for tool in tools:
        fields = as_object(tool)
        if fields.get("type") == "namespace" and as_list(fields.get("tools")):
            members: list[Any] = []
            for member in fields["tools"]:
                name = as_text(fields.get("name")), _name_of(member)[1]
                if stays(name, member if members else fields | {"tools": [member]}):
                    members.append(member)
            kept += [fields | {"tools": members}] if members else []
        elif stays(_name_of(tool), tool):
            kept.append(tool)
    return kept


def _name_of(tool: object) -> ToolName:
    """Of a definition or a reference. A hosted tool goes by its type."""
    fields = as_object(tool)
    kind, name = as_text(fields.get("type")), as_text(fields.get("name"))
    if kind == "namespace":
        return name, ""
    if kind == "mcp":
        return f"mcp {as_text(fields.get('server_label'))}", name
    return as_text(fields.get("namespace")), name or f"type {kind}"
