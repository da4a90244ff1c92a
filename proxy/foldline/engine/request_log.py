"""The one log line, count and span of each request that the engine serves."""

import time
from dataclasses import dataclass, field

import structlog

from foldline import metrics
from foldline.formats.outcome import Outcome, Usage
from foldline.state import spans, traces
from foldline.state.prompt import Prompt

log = structlog.get_logger()
CLIENT_LEFT = 499


@dataclass(slots=True)
class LogEntry:
    """Filled in as the request goes, so that it is true wherever the request ends."""

    door: str
    started: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    error: str = ""
    prompt: Prompt | None = None
    outcome: Outcome | None = None
    usage: Usage = field(default_factory=Usage)

    def write(self, ended: float) -> None:
        metrics.REQUESTS.labels(self.door, f"{self.status // 100}xx").inc()
        facts: dict[str, object] = {"error": self.error} if self.error else {}
        if self.prompt:
            request, view = self.prompt.request, (self.prompt.would_be or self.prompt).view
            facts |= {
                "conversation": request.conversation.record.id,
                "account": request.account,
                "model": request.model,
            }
            facts |= {
                "window": view.checkpoint_id,
                "input_tokens": self.usage.input,
                "output_tokens": self.usage.output,
            }
        log.info("request", door=self.door, status=self.status, **facts, ms=round(1000 * (ended - self.started)))
        if span := spans.current.get():
            self._describe(span)
            span.end(seconds_ago=time.monotonic() - ended)

    def _describe(self, span: spans.Span) -> None:
        span.describe({"gen_ai.operation.name": "chat", "http.response.status_code": self.status})
        if self.status >= 400 and self.status != CLIENT_LEFT:
            span.fail(str(self.status))
        if self.outcome:
            traces.describe_outcome(span, self.outcome)
        if self.prompt:
            request, view = self.prompt.request, (self.prompt.would_be or self.prompt).view
            traces.describe_call(span, request, request.model)
            span.describe({"foldline.account": request.account, "foldline.window": view.checkpoint_id})
