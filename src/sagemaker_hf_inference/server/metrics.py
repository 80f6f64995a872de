"""What Prometheus scrapes."""

from collections.abc import Callable
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from sagemaker_hf_inference.messages import Usage

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_STEPS = ("preprocess", "predict", "postprocess")


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def histogram(name: str, about: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"sagemaker_hf_{name}", about, ["model", *labels], registry=registry, buckets=buckets)

        self.requests = Counter("sagemaker_hf_requests", "POST and PUT requests", ["status"], registry=registry)
        self.queue_seconds = histogram("queue_seconds", "Time from arrival to a worker", _SECONDS)
        self.batch_size = histogram("batch_size", "Requests in a batch", _SIZES)
        self.restarts = Counter("sagemaker_hf_worker_restarts", "Workers that were lost", ["model"], registry=registry)
        self._step_seconds = histogram("step_seconds", "Time in a hook or its default", _SECONDS, "step")
        self._truncations = Counter(
            "sagemaker_hf_truncations", "Texts that were truncated", ["model"], registry=registry
        )
        self._prompt_tokens = Counter(
            "sagemaker_hf_prompt_tokens", "Tokens read to generate", ["model"], registry=registry
        )
        self._new_tokens = Counter("sagemaker_hf_generated_tokens", "Tokens written", ["model"], registry=registry)
        self._first_token = histogram("first_token_seconds", "Time from arrival to the first token", _SECONDS)
        self._between_tokens = histogram("between_tokens_seconds", "A request's mean time between tokens", _SECONDS)
        self._waiting = Gauge("sagemaker_hf_queue_length", "Requests that wait", ["model"], registry=registry)
        self._workers = Gauge("sagemaker_hf_ready_workers", "Workers that can answer", ["model"], registry=registry)

    def follow(self, model: str, waiting: Callable[[], int], workers: Callable[[], int]) -> None:
        self._waiting.labels(model).set_function(waiting)
        self._workers.labels(model).set_function(workers)
        for counter in (self.restarts, self._truncations, self._prompt_tokens, self._new_tokens):
            counter.labels(model)  # a series that starts at its first event hides that event from rate()

    def record(self, model: str, usage: Usage) -> None:
        for step, seconds in usage.seconds.items():
            self._step_seconds.labels(model, step).observe(seconds)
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
        by_model = (self.queue_seconds, self.batch_size, self.restarts, self._truncations, self._waiting, self._workers)
        of_generation = (self._prompt_tokens, self._new_tokens, self._first_token, self._between_tokens)
        series = [(metric, [model]) for metric in (*by_model, *of_generation)]
        series += [(self._step_seconds, [model, step]) for step in _STEPS]
        for metric, labels in series:
            with suppress(KeyError):
                metric.remove(*labels)

    def render(self) -> bytes:
        return generate_latest(self._registry)
