"""The workers of one model. Each one reports to the front itself, so health does not rest on a server's word."""

import asyncio
import contextlib
import logging
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.messages import Description, Request
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.sizing import Sizing
from sagemaker_hf_inference.workers.streams import Answer
from sagemaker_hf_inference.workers.supervisor import Supervisor
from sagemaker_hf_inference.workers.worker import Worker, WorkerLostError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Deliver = Callable[[int, Answer], None]  # takes a request's index in its batch

# In a row. A worker that is killed while it loads says less about the model than one that reports a failure.
_MAX_FAILED_LOADS, _MAX_LOST_LOADS = 3, 8
_GRACE_SECONDS = 2  # for a hung worker to print its traceback and exit by itself


class Pool(ABC):
    def __init__(self, assignment: link.Assignment, sizing: Sizing, supervisor: Supervisor) -> None:
        self.assignment, self.sizing = assignment, sizing
        self.workers: list[Worker] = []
        self.description: Description | None = None
        self.failure: StartupError | None = None  # set when the model cannot be loaded, at first or any more
        self.on_change: Callable[[], None] = lambda: None
        self.on_loss: Callable[[], None] = lambda: None
        self.on_failure: Callable[[StartupError], None] = lambda failure: None
        self._supervisor = supervisor
        self._folder = supervisor.new_folder()
        self._listener: asyncio.AbstractServer | None = None
        self._batch_numbers = count()
        self._changed = asyncio.Event()
        self._bad_loads = 0
        self._has_started = self._is_stopping = False

    @abstractmethod
    async def _launch(self) -> None:
        """Bring the number of processes to `sizing.workers`, and keep it there."""

    @abstractmethod
    async def _end_processes(self) -> None: ...

    @abstractmethod
    async def run(self, worker: Worker, requests: list[Request], deliver: Deliver) -> None:
        """Deliver an answer for each request, or raise WorkerLostError."""

    def _files_of(self, worker: Worker) -> list[Path]:
        """The temporary files that a worker would leave if it were killed. They show only after it has loaded."""
        return []

    @property
    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.is_ready]

    async def start(self) -> None:
        """Returns when all workers can answer."""
        self._listener = await asyncio.start_unix_server(self._attend, self._folder / link.SOCKET_NAME, limit=2**20)
        await self._launch()
        await self.until(lambda: len(self.ready) >= self.sizing.workers)
        self._has_started = True

    async def until(self, condition: Callable[[], bool]) -> None:
        while not self.failure and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self.failure:
            raise self.failure

    async def stop(self) -> None:
        self._is_stopping = True
        for worker in self.workers:
            worker.temporary_files = worker.temporary_files or self._files_of(worker)
        if self._listener:
            self._listener.close()
        await self._end_processes()
        shutil.rmtree(self._folder, ignore_errors=True)

    def give_up(self, failure: StartupError) -> None:
        if not self.failure:
            self.failure = failure
            self._announce()
            self.on_failure(failure)

    def _announce(self) -> None:
        self._changed.set()
        self.on_change()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Follow one worker from its greeting to its death."""
        with contextlib.closing(writer):
            if not isinstance(hello := await link.read(reader), link.Hello):
                return
            index = next(n for n in count() if all(other.index != n for other in self.workers))
            worker = Worker(hello.pid, index, writer)
            self.workers.append(worker)
            gpu = index % self.sizing.gpus if self.sizing.gpus else None
            worker.send(replace(self.assignment, index=index, gpu=gpu, neuron_cores=self.sizing.neuron_cores))
            report = await self._load_report(worker, reader)
            if isinstance(report, link.Ready):
                self.description, self._bad_loads, worker.is_ready = report.description, 0, True
                self._announce()
                await self._listen(worker, reader)
            self.workers.remove(worker)
            worker.is_ready = False
        for path in worker.temporary_files:
            path.unlink(missing_ok=True)
        if not isinstance(report, link.Ready):
            self._count_bad_load(report if isinstance(report, link.Failed) else None)
        elif not self._is_stopping and len(self.workers) < self.sizing.workers:
            logger.error("Worker %d (process %d) has ended; starting another", worker.index, worker.pid)
            self.on_loss()
        self._announce()
        await worker.inbox.put(None)

    async def _load_report(self, worker: Worker, reader: asyncio.StreamReader) -> link.Message | None:
        """How a worker's load went, or None if it died. One that hangs ends itself, so the time tells the two apart."""
        started, timeout, report = time.monotonic(), self.assignment.settings.load_timeout, None
        try:
            report = await asyncio.wait_for(link.read(reader), timeout + _GRACE_SECONDS)
        except asyncio.TimeoutError:
            worker.kill()
        if report is None and time.monotonic() - started >= timeout:
            advice = "The log shows where it was. If it needs longer, raise SAGEMAKER_HF_LOAD_TIMEOUT."
            return link.Failed(f"The model did not load within {timeout:g} s. {advice}", 504)
        return report

    async def _listen(self, worker: Worker, reader: asyncio.StreamReader) -> None:
        while (message := await link.read(reader)) is not None:
            if isinstance(message, link.Began):
                if worker.batch_begun is None:
                    worker.temporary_files = self._files_of(worker)
                worker.batch_begun = message.number
            else:
                await worker.inbox.put(message)

    def _count_bad_load(self, report: link.Failed | None) -> None:
        if self._is_stopping:
            return
        failure = StartupError("A worker ended while it loaded the model, perhaps for lack of memory.", 507)
        if report:
            failure = StartupError(report.message, report.status)
        self._bad_loads += 1
        if not self._has_started or self._bad_loads >= (_MAX_FAILED_LOADS if report else _MAX_LOST_LOADS):
            self.give_up(failure)
        else:
            logger.error("A new worker did not start, and will be tried again. %s", failure)

    async def _in_time(self, reply: Awaitable[Result | None], number: int, candidates: list[Worker]) -> Result:
        """Wait for a reply to batch `number`, which one of `candidates` has. None stands for its death."""
        started, timeout = time.monotonic(), self.assignment.settings.timeout
        with contextlib.suppress(asyncio.TimeoutError):
            if (result := await asyncio.wait_for(reply, timeout + _GRACE_SECONDS)) is not None:
                return result
        timed_out = time.monotonic() - started >= timeout
        holders = [worker for worker in {*candidates, *self.workers} if worker.batch_begun == number]
        for worker in holders or (candidates if len(candidates) == 1 and timed_out else []):
            worker.kill()
        raise WorkerLostError(had_begun=bool(holders), timed_out=timed_out)
