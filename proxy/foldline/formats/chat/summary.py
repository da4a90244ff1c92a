"""How a summary is asked for in Chat Completions."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from foldline.codec import jsonio
from foldline.formats.chat.envelope import OUTPUT_CAPS
from foldline.formats.chat.items import AFTER_RESULTS, message
from foldline.formats.envelope import Changes, Envelope
from foldline.formats.items import Item, Kind
from foldline.formats.outcome import Outcome

_NO_TOOLS = "Don't call a tool."
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call")
_SHAPE_THE_ANSWER = (
    *("n", "stop", "response_format", "prediction", "modalities", "audio", "logprobs", "top_logprobs", "logit_bias"),
    *("grammar", "json_schema", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("continue_final_message", "add_generation_prompt"),
)
_LEAVE_A_TRACE = ("store", "metadata")
_MODEL_SPECIFIC = ("reasoning_effort", "reasoning", "thinking", "verbosity", "temperature", "top_p", "service_tier")


@dataclass(frozen=True, slots=True)
class ChatSummaryPlan:
    """The conversation's own request. Tools are forbidden in words first: `tool_choice` can miss the cache."""

    envelope: Envelope
    model: str
    tokens: int
    tools: Literal["offered", "forbidden", "absent"]
    asks_usage: bool = True

    @classmethod
    def first(cls, envelope: Envelope, model: str, tokens: int) -> Self:
        return cls(envelope, model, tokens, "offered" if envelope.tools else "absent")

    @property
    def changes(self) -> Changes:
        envelope = self.envelope
        changes: dict[str, bytes | None] = dict.fromkeys(_SHAPE_THE_ANSWER + _LEAVE_A_TRACE)
        changes |= envelope.with_usage() if self.asks_usage else {}
        if envelope.output_cap < 2 * self.tokens:  # the cap covers reasoning too
            changes |= dict.fromkeys(OUTPUT_CAPS)
        if self.model != envelope.model:
            changes |= dict.fromkeys(_MODEL_SPECIFIC + OUTPUT_CAPS) | {"model": jsonio.dumps(self.model)}
        if self.tools == "absent":
            return changes | dict.fromkeys(_TOOL_FIELDS)
        if self.tools == "forbidden":
            return changes | {"tool_choice": b'"none"'}
        return changes if envelope.values.get("tool_choice") in ("auto", "none") else changes | {"tool_choice": None}

    def items(self, history: list[Item], prompt: str) -> list[Item]:
        """Mistral takes no user message straight after a result."""
        between = [message(AFTER_RESULTS, "assistant")] if history and history[-1].kind is Kind.RESULT else []
        return [*history, *between, message(prompt if self.tools == "absent" else f"{prompt} {_NO_TOOLS}")]

    def fallback(self, outcome: Outcome) -> Self | None:
        if self.asks_usage and "stream_options" in str(outcome.error):
            return replace(self, asks_usage=False)
        if self.tools == "offered" and outcome.succeeded:
            return replace(self, tools="forbidden")
        return replace(self, tools="absent") if self.tools == "forbidden" else None
