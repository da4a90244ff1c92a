"""The one log line, and the one count, of each request for a response."""

import time
from dataclasses import dataclass, field

import structlog

from foldline import metrics
from foldline.engine.record import Observer
from foldline.errors import ApiError
from foldline.formats.responses.outcome import Usage
from foldline.state.request import Situation

log = structlog.get_logger()

CLIENT_LEFT = 499


@dataclass(slots=True)
class LogEntry:
    door: str
    started: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    error: str = ""
    situation: Situation | None = None
    observer: Observer | None = None

    def write(self, ended: float) -> None:
        metrics.REQUESTS.labels(self.door, f"{self.status // 100}xx").inc()
        facts: dict[str, object] = {"error": self.error} if self.error else {}
        if s := self.situation:
            usage = self.observer.usage if self.observer else Usage()
            facts |= {"conversation": s.trail.conversation.id, "account": s.account, "model": s.envelope.model}
            facts |= {"window": s.view.window_id, "input_tokens": usage.input, "output_tokens": usage.output}
        log.info("request", door=self.door, status=self.status, **facts, ms=round(1000 * (ended - self.started)))


def cause_of(error: ApiError) -> str:
    """The message of a client's error may quote its request, so only its code is logged."""
    return error.message if error.status >= 500 else error.code
