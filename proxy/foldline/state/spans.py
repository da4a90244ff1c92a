"""OpenTelemetry spans, and which one the running task is in. They hold counts and names, never content.

With traces off there is no current span, so callers skip their work and nothing of OpenTelemetry is imported.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Tracer

Attributes = Mapping[str, str | int | bool]
Kind = Literal["SERVER", "CLIENT", "INTERNAL"]

current: ContextVar["Span | None"] = ContextVar("span", default=None)


class Span:
    """One timed piece of work. It is exported when it ends, and its children may outlive it."""

    def __init__(self, tracer: "Tracer", name: str, kind: Kind, parent: "Context", started: int) -> None:
        from opentelemetry.trace import SpanKind

        self._tracer, self._started, self._totals = tracer, started, Counter[str]()
        self._span = tracer.start_span(name, parent, SpanKind[kind], start_time=started)

    @classmethod
    def for_request(cls, tracer: "Tracer", headers: Mapping[str, str]) -> "Span":
        """Under the caller's `traceparent`, if that is valid."""
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        return cls(tracer, "chat", "SERVER", TraceContextTextMapPropagator().extract(headers), time.time_ns())

    def child(self, name: str, kind: Kind = "INTERNAL", *, seconds_ago: float = 0) -> "Span":
        from opentelemetry.trace import set_span_in_context

        started = max(time.time_ns() - int(seconds_ago * 1e9), self._started)
        return Span(self._tracer, name, kind, set_span_in_context(self._span), started)

    def rename(self, name: str) -> None:
        self._span.update_name(name)

    def describe(self, attributes: Attributes) -> None:
        self._span.set_attributes({name: value for name, value in attributes.items() if value != ""})

    def add(self, amounts: Mapping[str, int]) -> None:
        self._totals.update(amounts)

    def fail(self, kind: str) -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attribute("error.type", kind)
        self._span.set_status(StatusCode.ERROR)

    def end(self, *, seconds_ago: float = 0) -> None:
        self.describe(self._totals)
        self._span.end(time.time_ns() - int(seconds_ago * 1e9))


@contextmanager
def within(name: str, kind: Kind = "INTERNAL") -> Iterator[Span | None]:
    """A child of the current span, if there is one. An exception leaves only its type: its text may be content."""
    if not (parent := current.get()):
        yield None
        return
    token = current.set(span := parent.child(name, kind))
    try:
        yield span
    except BaseException as error:
        span.fail(type(error).__name__)
        raise
    finally:
        current.reset(token)
        span.end()
