"""A model as callers see it: one name and one queue for as long as it is loaded, whichever deployment answers."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.messages import (
    ADAPTER_HEADER,
    ALIAS_HEADER,
    AdapterCheck,
    AdapterFacts,
    Description,
    Request,
    Response,
    Usage,
    message_in,
)
from sagemaker_hf_inference.core.settings import LONGER_TIMEOUT, Settings
from sagemaker_hf_inference.models import snapshot
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.server.models.adapters import Adapters
from sagemaker_hf_inference.server.models.queue import Queue
from sagemaker_hf_inference.server.telemetry import Metrics, current_trace
from sagemaker_hf_inference.workers.pool import Listener, Pool
from sagemaker_hf_inference.workers.worker import Answer, Entry, LostRequest, Worker

WORKER_DIED = "The worker died with this request, and is being replaced. See the server's log."
_MAX_ATTEMPTS = 5  # on workers that died before they began; it bounds what no rule below foresees
_SMALL_BYTES = 2**16
_ANY_MODEL = ("tgi", "tei")  # as those servers' clients call the model
_PASSING_SHARE = 0.25  # a larger body joins a busy worker only if it is at most this much of one that is there


@dataclass(frozen=True, eq=False)
class Version:
    """A model's folder, its script's snapshot and its packages. Deployments that differ only in size share one."""

    source: str
    files: LocalModel
    scratch: Path
    code_stamps: snapshot.Stamps  # from just before the snapshot


@dataclass(frozen=True, eq=False)
class Deployment:
    """One version on one pool of workers."""

    version: Version
    pool: Pool

    @property
    def settings(self) -> Settings:
        return self.pool.assignment.settings

    @property
    def description(self) -> Description | None:
        """What the workers have loaded. One with no workers has none."""
        return self.pool.description

    @property
    def can_answer(self) -> bool:
        """Whether it has workers, or is about to replace them."""
        return self.pool.sizing.workers > 0 and not self.pool.failure


class ServedModel(Listener):
    def __init__(
        self, name: str, first: Deployment, metrics: Metrics, on_failure: Callable[[StartupError], None]
    ) -> None:
        """`on_failure` is called if the current deployment can no longer load the model."""
        self.name = name
        self.loaded_at = int(time.time())
        self.queue: Queue[Entry] = Queue(first.settings.queue_size, first.settings.queue_bytes)
        self.deployments: list[Deployment] = []  # the current one, then those that are finishing their requests
        self.adapters = Adapters(lambda: self.current.version.files.adapters)
        self._pins: Counter[Version] = Counter()
        self._changed = asyncio.Event()
        self._closed_because: str | None = None
        self._reported_failure: StartupError | None = None
        self._metrics, self._on_failure = metrics, on_failure
        metrics.follow(
            name, lambda: len(self.queue), lambda: len(self.current.pool.ready), lambda: len(self.adapters.all())
        )
        self.switch_to(first)

    @property
    def current(self) -> Deployment:
        return self.deployments[0]

    @property
    def settings(self) -> Settings:
        return self.current.settings

    @property
    def description(self) -> Description | None:
        return self.current.description

    @property
    def version(self) -> str:
        return self.current.version.files.version

    @property
    def is_healthy(self) -> bool:
        return bool(self.current.pool.ready) and self.current.can_answer and not self._closed_because

    def choosing(self, request: Request, name: str | None) -> Request:
        """The request, with the adapter that OpenAI's "model" names. Without adapters, any name is the model's."""
        if not (name and self.adapters.have_been_used) or request.headers.get(ADAPTER_HEADER):
            return request
        is_base = name in (self.name, self.current.version.source, *_ANY_MODEL) and not self.adapters.get(name)
        return request if is_base else replace(request, headers=request.headers | {ADAPTER_HEADER: name})

    def name_for(self, request: Request) -> str:
        """For the "model" of a reply."""
        adapter = request.headers.get(ADAPTER_HEADER)
        return (adapter and (request.headers.get(ALIAS_HEADER) or adapter)) or self.name

    async def facts_of(self, check: AdapterCheck) -> AdapterFacts:
        """Have a worker fit an adapter to the model. Raises InferenceError with the reason if it does not."""
        answer = await self.answer(Request(logs.request_id.get(), msgspec.json.encode(check), checks_adapter=True))
        assert isinstance(answer, Response)
        if answer.status != 200:
            raise InferenceError(message_in(answer.body), answer.status)
        return msgspec.json.decode(answer.body, type=AdapterFacts)

    async def answer(self, request: Request, pin: Version | None = None) -> Answer:
        """Queue a request, and wait for its answer. Cancel this when the caller has gone, and the work stops."""
        with self._queued([request], pin) as (entry,):
            return await entry.answer

    @property
    def at_once(self) -> int:
        """How many of one caller's requests are queued at a time: a batch for each worker."""
        return max(1, min(self.settings.batch_size * self.current.pool.sizing.workers, self.settings.queue_size // 4))

    async def answer_all(
        self, requests: Iterable[Request], pin: Version | None = None
    ) -> AsyncGenerator[Response, None]:
        """Whole answers, in order, for any number of requests. They take only part of the queue at a time."""
        table = self.adapters.table
        remaining = (replace(request, wants_whole=True, adapters=table) for request in requests)
        while part := list(islice(remaining, self.at_once)):
            with self._queued(part, pin) as entries:
                for entry in entries:
                    answer = await entry.answer
                    assert isinstance(answer, Response)
                    yield answer

    @contextmanager
    def pinned(self) -> Iterator[Deployment]:
        """Keep the current version running, for a call that names it, or that makes several requests."""
        self._require_open(None)
        version = (deployment := self.current).version
        self._pins[version] += 1
        try:
            yield deployment
        finally:
            self._pins -= Counter([version])
            self._changed.set()

    def switch_to(self, deployment: Deployment) -> None:
        """Have a started deployment take what waits and what comes. The last one finishes what it holds."""
        self.deployments.insert(0, deployment)
        deployment.pool.listener = self
        self.on_change()

    async def drain(self, deployment: Deployment) -> None:
        """Wait until a deployment holds no request, and no other depends on it, or the model is closed."""
        while not self._closed_because and (any(deployment.pool.entries()) or deployment in self._needed()):
            self._changed.clear()
            await self._changed.wait()

    def close(self, reason: str) -> None:
        """Refuse all that is unanswered, and all that comes."""
        self._closed_because = reason
        for entry in [*self.queue, *(entry for one in self.deployments for entry in one.pool.entries())]:
            self.queue.remove(entry)
            entry.refuse(reason, 503)
        self._changed.set()

    def on_change(self) -> None:
        if (failure := self.current.pool.failure) and failure is not self._reported_failure:
            self._reported_failure = failure
            self._on_failure(failure)
        if not all(one.can_answer for one in self.deployments):
            for entry in [entry for entry in self.queue if not self._deployment_for(entry.pin)]:
                self.queue.remove(entry)
                entry.refuse(self._why_unavailable(), 503)
        self._dispatch()
        self._changed.set()

    def on_restart(self) -> None:
        self._metrics.restarts.labels(self.name).inc()

    def on_usage(self, usage: Usage) -> None:
        if not self._closed_because:  # its series may have been removed
            self._metrics.record(self.name, usage)
            for name in filter(self.adapters.get, usage.adapters):
                self._metrics.adapter_requests.labels(self.name, name).inc()

    def on_losses(self, losses: Sequence[LostRequest]) -> None:
        """Try lost requests again. Only one that was alone when its worker died is at fault."""
        # An async script's code may still run for a request that has had its 504, so there it takes a second death.
        awaits = self.current.description and self.current.description.mode.awaits
        for loss in reversed(losses):
            entry = loss.entry
            entry.attempts += 1
            if entry.answer.done():
                entry.refuse("The worker ended before the answer did.", 500)
            elif entry.attempts < _MAX_ATTEMPTS and not (loss.was_alone and (entry.is_suspect or not awaits)):
                entry.is_suspect |= loss.had_begun
                self.queue.put_back(entry, entry.size, alone=entry.is_suspect)
            elif loss.timed_out:
                entry.refuse(
                    f"The request took more than {self.settings.timeout:g} s, so its worker was ended. The server's "
                    f"log shows where it was. If it needs longer, {LONGER_TIMEOUT}.",
                    504,
                )
            else:
                entry.refuse(WORKER_DIED, 500)

    @contextmanager
    def _queued(self, requests: Sequence[Request], pin: Version | None) -> Iterator[list[Entry]]:
        self._require_open(pin)
        entries = [Entry(replace(one, adapters=one.adapters or self.adapters.table), pin) for one in requests]
        if trace := current_trace.get():
            trace.follow(self.name, [entry.timing for entry in entries])
        try:
            for entry in entries:
                self.queue.put(entry, entry.size)
            self._dispatch()
            yield entries
        except BaseException:
            for entry in entries:
                self.queue.remove(entry)
                entry.cancel()
            self._changed.set()
            raise

    def _require_open(self, pin: Version | None) -> None:
        if self._closed_because or not (self._deployment_for(pin) if pin else self.current.can_answer):
            raise InferenceError(self._closed_because or self._why_unavailable(), 503)

    def _why_unavailable(self) -> str:
        if self.current.pool.failure:
            return "The model can no longer be loaded. The server's log says why."
        if self.current.can_answer:
            return "This version of the model has lost its workers. Send the request again."
        return "The model has no workers. Scale it up first."

    def _deployment_for(self, pin: object) -> Deployment | None:
        """The newest deployment that can answer a request with this pin."""
        return next((one for one in self.deployments if one.can_answer and pin in (None, one.version)), None)

    def _needed(self) -> set[Deployment | None]:
        return {self._deployment_for(pin) for pin in {*self._pins, *(entry.pin for entry in self.queue)}}

    def _dispatch(self) -> None:
        """Give each worker with room its share of the queue."""
        for deployment in self.deployments if self.queue else ():
            workers = deployment.pool.with_room()
            for place, worker in enumerate(workers):
                idle = sum(not other.held for other in workers[place:])
                mode = deployment.description and deployment.description.mode
                takes_any_size = mode and (mode.generates or mode.awaits)  # as those that it holds mostly wait
                fits = partial(self._fits, deployment, worker, math.inf if takes_any_size else _largest_to_join(worker))
                # A busy worker will be free again, so one must not take all that waits.
                ready = deployment.pool.ready
                share = math.ceil((len(self.queue) + sum(len(one.held) for one in ready)) / max(len(ready), 1))
                if batch := self.queue.take(min(worker.room, share), max(idle, 1), fits):
                    self._metrics.batch_size.labels(self.name).observe(len(batch))
                    for entry in batch:
                        entry.timing.taken_at = now = time.monotonic()
                        self._metrics.queue_seconds.labels(self.name).observe(now - entry.timing.queued_at)
                    deployment.pool.submit(worker, batch)

    def _fits(self, deployment: Deployment, worker: Worker, max_bytes: float, entry: Entry) -> bool:
        is_allowed = entry.size <= max_bytes and not (entry.is_suspect and worker.held)
        return is_allowed and self._deployment_for(entry.pin) is deployment


def _largest_to_join(worker: Worker) -> float:
    """The largest body that may pass those on a worker. Another large one does better to wait for whichever is free."""
    largest = max((entry.size for entry in worker.held.values()), default=0)
    return max(_SMALL_BYTES, _PASSING_SHARE * largest) if largest > _SMALL_BYTES else math.inf
