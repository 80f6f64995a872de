"""A model as the protocols see it: a queue in front of a pool of workers."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from sagemaker_hf_inference import logs
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.messages import Request, Response, error_response
from sagemaker_hf_inference.server.metrics import Metrics
from sagemaker_hf_inference.server.models.queue import Queue
from sagemaker_hf_inference.workers.pool import Pool
from sagemaker_hf_inference.workers.streams import Answer, LiveStream
from sagemaker_hf_inference.workers.worker import Worker, WorkerLostError

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 5  # to workers that died before they began; it bounds what no rule below foresees


@dataclass(eq=False)
class _Ticket:
    request: Request
    answer: asyncio.Future[Answer]
    queued: float = field(default_factory=time.monotonic)
    attempts: int = 0
    is_suspect: bool = False  # it was in a batch that ended its worker

    def settle(self, answer: Answer) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)
        elif isinstance(answer, LiveStream):
            answer.close()

    def refuse(self, message: str, status: int) -> None:
        self.settle(error_response(InferenceError(message, status)))


class ServedModel:
    def __init__(self, name: str, source: str, pool: Pool, metrics: Metrics) -> None:
        self.name, self.source, self.pool = name, source, pool
        self.settings, self.version = pool.assignment.settings, pool.assignment.model.version
        self.successor: ServedModel | None = None
        self.loaded_at = int(time.time())
        self.queue: Queue[_Ticket] = Queue(self.settings.queue_size, self.settings.queue_bytes)
        self._running: dict[Worker, tuple[asyncio.Task[None], list[_Ticket]]] = {}
        self._closed_because: str | None = None
        self._metrics = metrics
        metrics.follow(name, lambda: len(self.queue), lambda: len(pool.ready))
        pool.on_change, pool.on_loss = self._dispatch, metrics.restarts.labels(name).inc

    @property
    def is_healthy(self) -> bool:
        return bool(self.pool.ready) and not self.pool.failure and not self._closed_because

    async def answer(self, request: Request) -> Answer:
        """Cancel this when the caller has gone: a request that is still waiting is then never run."""
        with self._queued([request]) as (ticket,):
            return await ticket.answer

    async def answer_all(self, requests: Iterable[Request]) -> AsyncGenerator[Response, None]:
        """Whole answers, in order, for any number of requests. They take only part of the queue at a time."""
        remaining = iter(requests)
        at_once = max(1, min(self.settings.batch_size * self.pool.sizing.workers, self.settings.queue_size // 4))
        while part := list(islice(remaining, at_once)):
            with self._queued(part) as tickets:
                for ticket in tickets:
                    answer = await ticket.answer
                    yield await answer.whole(self.settings) if isinstance(answer, LiveStream) else answer

    @contextmanager
    def _queued(self, requests: Sequence[Request]) -> Iterator[list[_Ticket]]:
        if self.successor:  # the request was still arriving when the model was scaled
            with self.successor._queued(requests) as tickets:
                yield tickets
            return
        if self._closed_because or not self.pool.sizing.workers:
            raise InferenceError(self._closed_because or "The model has no workers. Scale it up first.", 503)
        tickets = [_Ticket(request, asyncio.get_running_loop().create_future()) for request in requests]
        try:
            for ticket in tickets:
                self.queue.put(ticket, len(ticket.request.body))
            self._dispatch()
            yield tickets
        except BaseException:
            for ticket in tickets:
                self.queue.remove(ticket)
                if not ticket.answer.cancel() and not ticket.answer.cancelled():
                    ticket.settle(ticket.answer.result())  # which closes a stream that nobody will read
            raise

    async def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._running and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait([task for task, _ in self._running.values()], timeout=left)

    def close(self, reason: str) -> None:
        """Refuse all that is unanswered, and all that comes."""
        self._closed_because = reason
        unanswered = [ticket for _, batch in self._running.values() for ticket in batch]
        while self.queue:
            unanswered += self.queue.take(len(self.queue))
        for ticket in unanswered:
            ticket.refuse(reason, 503)

    def _dispatch(self) -> None:
        if self.pool.failure and not self._closed_because:
            self.close("The model can no longer be loaded. The server's log says why.")
        # Under MMS a batch may run on another worker than the one that it was counted against.
        free = [worker for worker in self.pool.ready if worker not in self._running]
        while free and self.queue and not self._closed_because:
            batches = self.pool.description and self.pool.description.batches
            batch = self.queue.take(self.settings.batch_size if batches else 1, len(free))
            self._metrics.batch_size.labels(self.name).observe(len(batch))
            for ticket in batch:
                self._metrics.queue_seconds.labels(self.name).observe(time.monotonic() - ticket.queued)
            worker = free.pop()
            self._running[worker] = asyncio.create_task(self._run(worker, batch)), batch

    async def _run(self, worker: Worker, batch: list[_Ticket]) -> None:
        def deliver(index: int, answer: Answer) -> None:
            batch[index].settle(answer)
            self._metrics.record(self.name, (answer.head if isinstance(answer, LiveStream) else answer).usage)

        try:
            logs.request_id.set(",".join(ticket.request.id for ticket in batch))  # this task has a context of its own
            await self.pool.run(worker, [ticket.request for ticket in batch], deliver)
        except WorkerLostError as loss:
            for ticket in reversed(batch):
                self._retry_or_refuse(ticket, loss, was_alone=len(batch) == 1)
        except Exception:
            logger.exception("A batch was lost in the front, which is a bug")
            worker.kill()
            for ticket in batch:
                ticket.refuse("The server lost this request. Its log has the traceback.", 500)
        finally:
            del self._running[worker]
            self._dispatch()

    def _retry_or_refuse(self, ticket: _Ticket, loss: WorkerLostError, *, was_alone: bool) -> None:
        ticket.attempts += 1
        if ticket.answer.done():
            return
        if ticket.attempts < _MAX_ATTEMPTS and not (was_alone and loss.had_begun):
            ticket.is_suspect |= loss.had_begun
            self.queue.put_back(ticket, len(ticket.request.body), alone=ticket.is_suspect)
        elif loss.timed_out:
            ticket.refuse(
                f"The request took more than {self.settings.timeout:g} s, so its worker was ended. The server's log "
                "shows where it was; SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS raises the limit.",
                504,
            )
        else:
            ticket.refuse("The worker died with this request, and is being replaced. See the server's log.", 500)
