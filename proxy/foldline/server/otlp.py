"""Send spans by OTLP, as the standard `OTEL_*` variables say.

Those are often set for a whole machine, or for the agent under `foldline run`. So where Foldline can't do as they
ask, it warns and serves without traces.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING

import structlog

from foldline.errors import ConfigError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Tracer

_PROTOCOL = "http/protobuf"


@asynccontextmanager
async def exporting() -> AsyncIterator["Tracer | None"]:
    """None if traces are off. On leaving, the spans that are waiting are sent."""
    provider = None
    try:
        provider = _provider() if _is_wanted() else None
    except ConfigError as error:
        structlog.get_logger().warning("traces_off", cause=str(error))
    try:
        yield provider.get_tracer("foldline", version("foldline")) if provider else None
    finally:
        if provider:
            await asyncio.to_thread(provider.shutdown)


def _is_wanted() -> bool:
    exporters = _variable("OTEL_TRACES_EXPORTER")
    if _variable("OTEL_SDK_DISABLED") == "true" or exporters == "none":
        return False
    if exporters and "otlp" not in map(str.strip, exporters.split(",")):
        raise ConfigError("Foldline exports by OTLP alone, which OTEL_TRACES_EXPORTER doesn't name")
    return bool(exporters or _otlp("ENDPOINT"))


def _provider() -> "TracerProvider":
    if _otlp("PROTOCOL") not in ("", _PROTOCOL):
        raise ConfigError(f"Foldline exports by {_PROTOCOL} alone; set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to that")
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "foldline"}))
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ImportError:
        raise ConfigError("traces need an extra. In the checkout: pip install '.[otel]'") from None
    except ValueError as error:
        raise ConfigError(f"an OTEL_* variable is not valid: {error}") from None
    return provider


def _otlp(setting: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{setting}") or _variable(f"OTEL_EXPORTER_OTLP_{setting}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
