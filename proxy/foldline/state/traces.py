"""What spans say of calls, tools and compactions. `gen_ai.*` names follow OpenTelemetry's GenAI conventions."""

from foldline.formats.outcome import Outcome, Usage
from foldline.state.request import Request
from foldline.state.spans import Span
from foldline.store.records import Event

_LONGEST_NAME = 200
_OF_EVENT = ("status", "trigger", "reason", "implementation", "phase", "tokens_before", "tokens_after", "duration_ms")


def describe_call(span: Span, request: Request, model: str) -> None:
    model = request.redact(model)[:_LONGEST_NAME]
    span.rename(f"chat {model}".strip())
    span.describe(
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": request.format.provider,
            "gen_ai.request.model": model,
            "gen_ai.conversation.id": request.conversation.record.id,
        }
    )


def describe_tool(span: Span, request: Request, name: str, calls: int) -> None:
    span.describe(
        {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.conversation.id": request.conversation.record.id,
            "foldline.calls": calls,
        }
    )


def describe_outcome(span: Span, outcome: Outcome) -> None:
    span.describe({"gen_ai.response.id": outcome.id[:_LONGEST_NAME]})
    if outcome.error or outcome.status >= 400:
        span.fail(outcome.cause)


def add_usage(span: Span, usage: Usage) -> None:
    span.add(
        {
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.cache_read.input_tokens": usage.cached,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
            "gen_ai.usage.output_tokens": usage.output,
        }
    )


def add_compaction(parent: Span, event: Event) -> None:
    """The span starts no earlier than its request, though the work may have been done ahead of need."""
    span = parent.child("compaction", seconds_ago=event.duration_ms / 1000)
    span.describe({f"foldline.compaction.{name}": getattr(event, name) for name in _OF_EVENT})
    span.describe({"gen_ai.conversation.id": event.conversation, "foldline.window": event.checkpoint})
    span.end()
