"""What Prometheus scrapes."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from sagemaker_hf_inference.core.messages import Usage

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._by_model: list[Counter | Gauge | Histogram] = []

        def counter(name: str, about: str, *labels: str) -> Counter:
            self._by_model.append(made := Counter(f"sagemaker_hf_{name}", about, ["model", *labels], registry=registry))
            return made

        def gauge(name: str, about: str) -> Gauge:
            self._by_model.append(made := Gauge(f"sagemaker_hf_{name}", about, ["model"], registry=registry))
            return made

        def histogram(name: str, about: str, *labels: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            made = Histogram(f"sagemaker_hf_{name}", about, ["model", *labels], registry=registry, buckets=buckets)
            self._by_model.append(made)
            return made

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

    def follow(self, model: str, waiting: Callable[[], int], workers: Callable[[], int]) -> None:
        self._waiting.labels(model).set_function(waiting)
        self._workers.labels(model).set_function(workers)
        for counter in (self.restarts, self._truncations, self._prompt_tokens, self._new_tokens):
            counter.labels(model)  # a series that starts at its first event hides that event from rate()

    def record(self, model: str, usage: Usage) -> None:
        for step, seconds in usage.seconds.items():
            self._step_seconds.labels(model, step).observe(seconds)
        for hook, kind in usage.exceptions:
            self._exceptions.labels(model, hook, kind).inc()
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

    def render(self) -> bytes:
        return generate_latest(self._registry)
