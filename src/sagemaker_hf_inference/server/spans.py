"""Send a call's trace to an OpenTelemetry collector, if the standard variables name one."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from sagemaker_hf_inference.core.errors import MissingExtraError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.version import DISTRIBUTION, own_version
from sagemaker_hf_inference.server.trace import Trace

logger = logging.getLogger(__name__)

_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}  # by protocol: the end of the package's name


class SpanExporter:
    """Makes spans once a call is over, from its times, so that no request waits for them."""

    def __init__(self, exporter: Any) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        ours = Resource.create({"service.name": DISTRIBUTION, "service.version": own_version()})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer(DISTRIBUTION, own_version())

    def export(self, trace: Trace, route: str, status: int, request_id: str, headers: Mapping[str, str]) -> None:
        """`route` is the method and the path's pattern. `headers` may name the caller's span, which ours continue."""
        from opentelemetry import propagate
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

        offset = time.time() - time.monotonic()

        def in_nanoseconds(moment: float) -> int:
            return int((moment + offset) * 1e9)

        method, _, pattern = route.partition(" ")
        facts = {"http.request.method": method, "http.route": pattern, "http.response.status_code": status}
        facts |= {"sagemaker_hf.model": trace.model or "", "sagemaker_hf.request_id": request_id}
        caller = propagate.extract(headers)
        whole = self._tracer.start_span(route, caller, SpanKind.SERVER, facts, start_time=in_nanoseconds(trace.began))
        if status >= 500:
            whole.set_status(StatusCode.ERROR)
        for name, phase in trace.phases().items() if whole.is_recording() else ():
            part = self._tracer.start_span(name, set_span_in_context(whole), start_time=in_nanoseconds(phase.began))
            part.set_attribute("sagemaker_hf.busy_seconds", phase.seconds)
            part.end(in_nanoseconds(phase.ended))
        whole.end()

    def flush(self) -> None:
        """Send what is left. It blocks for as long as a collector that has gone makes it."""
        self._provider.force_flush()


def open_exporter(settings: Settings) -> SpanExporter | None:
    """The exporter that the variables ask for. One that cannot be had is a warning, as serving matters more."""
    if not settings.otlp_endpoint or "otlp" not in settings.traces_exporter:
        return None
    if (kind := _EXPORTERS.get(settings.otlp_protocol)) is None:
        logger.warning("No spans are sent. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to %s", " or ".join(_EXPORTERS))
        return None
    with suppress(ImportError):
        return SpanExporter(
            import_module(f"opentelemetry.exporter.otlp.proto.{kind}.trace_exporter").OTLPSpanExporter()
        )
    over_grpc = " Over gRPC it also needs opentelemetry-exporter-otlp-proto-grpc." if kind == "grpc" else ""
    logger.warning("%s%s", MissingExtraError("Sending spans to the collector", "otel"), over_grpc)
    return None
