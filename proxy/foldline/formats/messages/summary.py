"""How a summary is asked for in the Messages API."""

from dataclasses import dataclass, replace
from typing import Self

from foldline.codec import jsonio
from foldline.codec.jsonio import as_count, as_object
from foldline.formats import steps
from foldline.formats.envelope import Changes
from foldline.formats.items import Item, Kind
from foldline.formats.messages import compaction, markers
from foldline.formats.messages.envelope import CONTEXT_MANAGEMENT, MessagesEnvelope
from foldline.formats.messages.items import message
from foldline.formats.outcome import Outcome

_NO_TOOLS = "\nCall no tool: answer in text."
_MODEL_SPECIFIC = ("thinking", "output_config", "speed", "temperature", "top_p", "top_k", CONTEXT_MANAGEMENT)
_NOT_FOR_OWN_CALLS = ("stop_sequences", "thread", compaction.FIELD)
_LEAST_OUTPUT, _MOST_OUTPUT, _THINKING = 1_024, 4_096, 12_000  # tokens
_ON_DEMAND_OUTPUT = 16_000  # the provider decides how long its own summary is


@dataclass(frozen=True, slots=True)
class MessagesSummaryPlan:
    """The conversation's own request. Changing `tool_choice` would miss the cache, so at first words forbid tools."""

    envelope: MessagesEnvelope
    model: str
    tokens: int
    forbids_tools: bool
    is_plain: bool  # without thinking, system messages or any setting that a model might lack

    @classmethod
    def first(cls, envelope: MessagesEnvelope, model: str, tokens: int) -> Self:
        values, is_foreign = envelope.values, model != envelope.model
        is_forced = as_object(values.get("tool_choice")).get("type") in ("any", "tool")
        acts_upstream = bool(values.get("mcp_servers") or values.get("container"))  # such a call would really run
        return cls(envelope, model, tokens, is_forced or acts_upstream or is_foreign, is_foreign)

    @property
    def changes(self) -> Changes:
        envelope = self.envelope
        changes = {**envelope.without_format(), **envelope.with_edits(lambda name: not name.startswith("compact"))}
        changes |= dict.fromkeys(_NOT_FOR_OWN_CALLS) | {"stream": b"true", "max_tokens": b"%d" % self._output_cap}
        if self.forbids_tools and envelope.tools:
            changes["tool_choice"] = b'{"type":"none"}'
        if self.is_plain:
            changes |= dict.fromkeys(_MODEL_SPECIFIC) | {"model": jsonio.dumps(self.model)}
        return changes

    def on_demand(self, instructions: str | None) -> Changes:
        """Has the upstream write the summary in its own way. It can't also be asked for other edits."""
        asked = jsonio.dumps({"type": "summarize"} | ({"instructions": instructions} if instructions else {}))
        cap = b"%d" % max(self._output_cap, _ON_DEMAND_OUTPUT)
        return {**self.changes, compaction.FIELD: asked, CONTEXT_MANAGEMENT: None, "max_tokens": cap}

    @property
    def _output_cap(self) -> int:
        """Thinking counts against it. It is kept low, because older models take it out of their window."""
        thinking = {} if self.is_plain else as_object(self.envelope.values.get("thinking"))
        needed = min(max(2 * self.tokens, _LEAST_OUTPUT), _MOST_OUTPUT) + as_count(thinking.get("budget_tokens"))
        may_think = not self.is_plain and thinking.get("type") not in ("enabled", "disabled")
        return max(needed, min(needed + _THINKING * may_think, self.envelope.output_cap))

    def items(self, history: list[Item], prompt: str) -> list[Item]:
        return [*self.sent(history), message(prompt + _NO_TOOLS * bool(self.envelope.tools))]

    def sent(self, history: list[Item]) -> list[Item]:
        """The client's marker has moved past this prefix, and only a marker near an earlier one finds its entry."""
        if not self.is_plain:
            return markers.marked(history, len(history), markers.BRIEF)
        kept = [item for item in steps.detached(history) if item.kind not in (Kind.SETUP, Kind.OTHER)]
        return [message(item.text, "developer") if item.kind is Kind.INSTRUCTION else item for item in kept]

    def fallback(self, outcome: Outcome) -> Self | None:
        if outcome.succeeded:
            return None if self.forbids_tools else replace(self, forbids_tools=True)
        return None if self.is_plain else replace(self, is_plain=True)
