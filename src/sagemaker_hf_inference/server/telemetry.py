"""What the server reports of its work: metrics for Prometheus, and each call's times, also as OpenTelemetry spans."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from sagemaker_hf_inference.core.errors import MissingExtraError
from sagemaker_hf_inference.core.libraries import DISTRIBUTION, own_version
from sagemaker_hf_inference.core.messages import Response, Usage
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.workers.worker import Timing

logger = logging.getLogger(__name__)

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_MAX_REQUESTS = 1000  # the last of a call's; going through all of a huge one would hold up the front
_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}  # by protocol: the end of the package's name


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._by_model: list[Counter | Gauge | Histogram] = []

        def by_model(kind: Any, name: str, about: str, *labels: str, **options: Any) -> Any:
            self._by_model.append(kind(f"sagemaker_hf_{name}", about, ["model", *labels], registry=registry, **options))
            return self._by_model[-1]

        counter, gauge = partial(by_model, Counter), partial(by_model, Gauge)
        histogram = partial(by_model, Histogram, buckets=_SECONDS)
        self.requests = Counter("sagemaker_hf_requests", "POST and PUT requests", ["status"], registry=registry)
        self.request_seconds = histogram("request_seconds", "Time from a call's headers to its answer's last byte")
        self.queue_seconds = histogram("queue_seconds", "Time from arrival to a worker")
        self.batch_size = histogram("batch_size", "Requests in a batch", buckets=_SIZES)
        self.restarts = counter("worker_restarts", "Workers that were lost")
        self._step_seconds = histogram("step_seconds", "Time in a hook or its default", "step")
        self._exceptions = counter("hook_exceptions", "Exceptions that the script raised", "hook", "type")
        self._truncations = counter("truncations", "Texts that were truncated")
        self._prompt_tokens = counter("prompt_tokens", "Tokens read to generate")
        self._new_tokens = counter("generated_tokens", "Tokens written")
        self._first_token = histogram("first_token_seconds", "Time from arrival to the first token")
        self._between_tokens = histogram("between_tokens_seconds", "A request's mean time between tokens")
        self._waiting = gauge("queue_length", "Requests that wait")
        self._workers = gauge("ready_workers", "Workers that can answer")
        self.adapter_requests = counter("adapter_requests", "Requests that chose an adapter", "adapter")
        self._adapter_loads = counter("adapter_loads", "Times that a worker read an adapter from disk")
        self._adapters = gauge("adapters", "Adapters that requests can choose")

    def follow(
        self, model: str, waiting: Callable[[], int], workers: Callable[[], int], adapters: Callable[[], int]
    ) -> None:
        self._adapters.labels(model).set_function(adapters)
        self._waiting.labels(model).set_function(waiting)
        self._workers.labels(model).set_function(workers)
        for counter in (self.restarts, self._truncations, self._prompt_tokens, self._new_tokens, self._adapter_loads):
            counter.labels(model)  # a series that starts at its first event hides that event from rate()

    def record(self, model: str, usage: Usage) -> None:
        for step, seconds in usage.seconds.items():
            self._step_seconds.labels(model, step).observe(seconds)
        for hook, kind in usage.exceptions:
            self._exceptions.labels(model, hook, kind).inc()
        if usage.adapter_loads:
            self._adapter_loads.labels(model).inc(usage.adapter_loads)
        if usage.truncated:
            self._truncations.labels(model).inc(usage.truncated)
        if (generation := usage.generation).new_tokens:
            self._prompt_tokens.labels(model).inc(generation.prompt_tokens)
            self._new_tokens.labels(model).inc(generation.new_tokens)
        if generation.first_token_seconds is not None:
            self._first_token.labels(model).observe(generation.first_token_seconds)
        if generation.gaps:
            self._between_tokens.labels(model).observe(generation.gap_seconds / generation.gaps)

    def forget(self, model: str) -> None:
        for metric in self._by_model:
            metric.remove_by_labels({"model": model})

    def render(self) -> Response:
        return Response(200, generate_latest(self._registry), {"content-type": _PROMETHEUS_TEXT})


@dataclass
class Phase:
    """The wait in the queue, or a step. Its times are on the monotonic clock."""

    began: float
    ended: float
    seconds: float  # of work, which is less than from beginning to end where other requests had turns


@dataclass
class Trace:
    began: float = field(default_factory=time.monotonic)
    model: str | None = None  # once a request has been queued for one
    _timings: list[Timing] = field(default_factory=list)

    def follow(self, model: str, timings: Sequence[Timing]) -> None:
        """Add the requests that the call has been made into."""
        self.model = model
        self._timings = [*self._timings, *timings][-_MAX_REQUESTS:]

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def phases(self) -> dict[str, Phase]:
        """The phases so far. A call's requests run side by side, so each phase is the longest among them."""
        longest: dict[str, Phase] = {}
        for timing in self._timings:
            left_queue = timing.taken_at or time.monotonic()
            phases = {"queue": Phase(timing.queued_at, left_queue, left_queue - timing.queued_at)}
            if usage := timing.usage:
                phases |= {step: Phase(*span, usage.seconds[step]) for step, span in usage.spans.items()}
            for name, phase in phases.items():
                if name not in longest or phase.seconds > longest[name].seconds:
                    longest[name] = phase
        return longest

    def server_timing(self) -> str:
        """The value of the Server-Timing header."""
        seconds = {name: phase.seconds for name, phase in self.phases().items()} | {"total": self.seconds}
        return ", ".join(f"{name};dur={1000 * value:.2f}" for name, value in seconds.items())


current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)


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
