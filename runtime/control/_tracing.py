"""OpenTelemetry, when somebody asks for it. Until then nothing of it is imported, and nothing listens to the bus."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from actors.lowlevel import log
from runtime.events import EventBus

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Tracer


@contextmanager
def tracing(bus: EventBus) -> Iterator[None]:
    """Turn the bus's events into spans, if the process has a tracer provider by now."""
    if (tracer := _host_tracer()) is None:
        yield
        return
    from runtime.control._spans import Spans

    spans = Spans(tracer)
    stop_listening = bus.listen(spans.record, Spans.TYPES)
    try:
        yield
    finally:
        stop_listening()
        spans.close()


@contextmanager
def exporting_spans() -> Iterator[None]:
    """Give this process a tracer provider if the OTEL_* variables name an endpoint, and flush it on the way out.

    For whoever owns the process, around the runtime. A setting that cannot work is logged, and stops no work.
    """
    if not _export_is_wanted() or _host_tracer() or (provider := _otlp_provider()) is None:
        yield
        return
    from opentelemetry.trace import set_tracer_provider

    set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _host_tracer() -> Tracer | None:
    if "opentelemetry.trace" not in sys.modules and "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ:
        return None
    from opentelemetry import trace

    tracer = trace.get_tracer("beamtree")
    return None if isinstance(tracer, trace.ProxyTracer | trace.NoOpTracer) else tracer


def _export_is_wanted() -> bool:
    exporters = [name.strip() for name in (_setting("OTEL_TRACES_EXPORTER") or "otlp").split(",")]
    return bool(_otlp_setting("ENDPOINT")) and "otlp" in exporters and _setting("OTEL_SDK_DISABLED") != "true"


def _otlp_provider() -> TracerProvider | None:
    if (protocol := _otlp_setting("PROTOCOL")) not in ("", "http/protobuf"):
        _not_exporting(f"the OTLP protocol {protocol!r} is not supported; use http/protobuf, usually on port 4318")
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        _not_exporting("an OTLP endpoint is set, but the exporter is missing; install beamtree's `otel` extra")
        return None
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "beamtree"}))
    try:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except (ValueError, OSError) as error:
        _not_exporting(f"{error}; correct the OTEL_* variables")
        return None
    return provider


def _not_exporting(why: str) -> None:
    log(logging.WARNING, "tracing.not_exporting", why=why)


def _otlp_setting(name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
