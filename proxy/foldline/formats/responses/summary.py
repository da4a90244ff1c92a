"""How a summary is asked for in the Responses API."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from foldline.formats import openai
from foldline.formats.envelope import Changes
from foldline.formats.items import Item, Kind
from foldline.formats.outcome import Outcome
from foldline.formats.responses.envelope import ResponsesEnvelope
from foldline.formats.responses.items import ResponsesItem, message

_PLAIN_TEXT = ResponsesItem.of({"type": "configuration_update", "text": {"format": {"type": "text"}}})
_UPDATES_FROM = (6, 0)


@dataclass(frozen=True, slots=True)
class ResponsesSummaryPlan:
    """The conversation's own request, with tools forbidden and structured output turned off."""

    envelope: ResponsesEnvelope
    model: str
    updates_format: bool  # by an item at the end, since dropping the field would miss the cache
    has_tools: bool
    forbids_tools: bool

    @classmethod
    def first(cls, envelope: ResponsesEnvelope, model: str, items: Sequence[Item]) -> Self:
        updates = [item for item in items if item.type == "configuration_update"]
        takes_updates = model == envelope.model and (bool(updates) or openai.gpt_version(model) >= _UPDATES_FROM)
        updates_format = (envelope.has_format and takes_updates) or any(b'"format"' in item.raw for item in updates)
        has_tools = bool(envelope.tools) or any(item.kind is Kind.SETUP and item.value.get("tools") for item in items)
        return cls(envelope, model, updates_format, has_tools, forbids_tools=has_tools)

    @property
    def changes(self) -> Changes:
        changes = {
            **({} if self.updates_format else self.envelope.without_format()),
            **self.envelope.own_call(self.model),
        }
        changes["tool_choice"] = b'"none"' if self.forbids_tools else None
        return changes if self.has_tools else changes | {"tools": None}

    def items(self, history: list[Item], prompt: str) -> list[Item]:
        kept = history if self.has_tools else [item for item in history if item.type != "additional_tools"]
        return [*kept, message(prompt), *([_PLAIN_TEXT] if self.updates_format else [])]

    def fallback(self, outcome: Outcome) -> Self | None:
        if outcome.succeeded:  # the server ignored `tool_choice`
            return replace(self, has_tools=False, forbids_tools=False) if self.has_tools else None
        if self.forbids_tools and "tool_choice" in str(outcome.error):
            return replace(self, forbids_tools=False)
        return replace(self, updates_format=False) if self.updates_format else None
