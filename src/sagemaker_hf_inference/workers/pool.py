"""The workers of one deployment. Each one reports to the front itself, so health does not rest on a server's word."""

import asyncio
import contextlib
import logging
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Description, Usage
from sagemaker_hf_inference.models import snapshot
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.sizing import Sizing
from sagemaker_hf_inference.workers.supervisor import Supervisor
from sagemaker_hf_inference.workers.worker import GRACE_SECONDS, Entry, LostRequest, Worker

logger = logging.getLogger(__name__)

# In a row. A worker that is killed while it loads says less about the model than one that reports a failure.
_MAX_FAILED_LOADS, _MAX_LOST_LOADS = 3, 8


class Listener:
    """What a pool tells the model that it serves. Until it has one, nothing listens."""

    def on_change(self) -> None:
        """A worker has come or gone, or has more room, or the pool has failed."""

    def on_restart(self) -> None: ...

    def on_losses(self, losses: Sequence[LostRequest]) -> None: ...

    def on_usage(self, usage: Usage) -> None: ...


class Pool(ABC):
    def __init__(self, assignment: link.Assignment, sizing: Sizing, supervisor: Supervisor) -> None:
        self.assignment, self.sizing = assignment, sizing
        self.workers: list[Worker] = []
        self.description: Description | None = None
        self.failure: StartupError | None = None  # set when the model cannot be loaded, at first or any more
        self.listener = Listener()
        self._supervisor = supervisor
        self._folder = supervisor.new_folder()
        self._server: asyncio.AbstractServer | None = None
        self._numbers = count()
        self._changed = asyncio.Event()
        self._stamps: snapshot.Stamps = {}
        self._bad_loads = 0
        self._has_started = self._is_stopping = False

    @abstractmethod
    async def _launch(self, workers: int) -> None:
        """Bring the number of processes up to `workers`, and keep it there."""

    @abstractmethod
    async def _end_processes(self) -> None: ...

    def _files_of(self, worker: Worker) -> list[Path]:
        """The temporary files that a worker would leave if it were killed. They show only after it has loaded."""
        return []

    @property
    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.is_ready]

    @property
    def is_starting(self) -> bool:
        return not self._has_started

    def with_room(self) -> list[Worker]:
        """The workers that can be given requests now, the least busy first."""
        return sorted((worker for worker in self.workers if worker.room), key=lambda worker: len(worker.held))

    def entries(self) -> Iterator[Entry]:
        """The requests that have been submitted, and are not yet over."""
        for worker in self.workers:
            yield from worker.held.values()

    def submit(self, worker: Worker, entries: Sequence[Entry]) -> None:
        """Hand requests to a worker that has room. Each is answered, or comes back to the listener as a loss."""
        numbered = self._numbered(entries)
        worker.hold(numbered)
        worker.send(link.Submit({number: entry.request for number, entry in numbered.items()}))

    async def start(self, workers: int) -> None:
        """Start so many of the workers, and wait until all can answer."""
        self._server = await asyncio.start_unix_server(self._attend, self._folder / link.SOCKET_NAME, limit=2**20)
        await self._launch(workers)
        while not self.failure and len(self.ready) < workers:
            self._changed.clear()
            await self._changed.wait()
        if self.failure:
            raise self.failure
        self._has_started = True

    async def fill(self) -> None:
        """Start the workers that `start` left out, if any."""
        if not self._is_stopping:
            await self._launch(self.sizing.workers)

    async def stop(self) -> None:
        self._is_stopping = True
        for worker in self.workers:
            worker.temporary_files = worker.temporary_files or self._files_of(worker)
        if self._server:
            self._server.close()
        await self._end_processes()
        shutil.rmtree(self._folder, ignore_errors=True)

    def give_up(self, failure: StartupError) -> None:
        if not self.failure:
            self.failure = failure
            self._announce()

    def _numbered(self, entries: Sequence[Entry]) -> dict[int, Entry]:
        return {next(self._numbers): entry for entry in entries}

    def _announce(self) -> None:
        for worker in self.ready:
            if worker.is_outdated and not worker.held:
                worker.kill()
        self._changed.set()
        self.listener.on_change()

    def _receive(self, worker: Worker, message: link.Message) -> None:
        """Act on a frame from a worker that has loaded the model."""
        if not worker.has_taken:
            worker.temporary_files = self._files_of(worker)
        before = worker.room, len(worker.held)
        worker.receive(message)
        if (worker.room, len(worker.held)) != before:
            self._announce()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Follow one worker from its greeting to its death."""
        with contextlib.closing(writer):
            if not isinstance(hello := await link.read(reader), link.Hello):
                return
            index = next(n for n in count() if all(other.index != n for other in self.workers))
            timeout = self.assignment.settings.timeout
            worker = Worker(hello.pid, index, writer, timeout, lambda usage: self.listener.on_usage(usage))
            self.workers.append(worker)
            report = await self._load(worker, reader)
            if isinstance(report, link.Ready):
                self.description, self._bad_loads = report.description, 0
                worker.batch_size, worker.is_ready = report.batch_size, True
                self._announce()
                await self._listen(worker, reader)
            self.workers.remove(worker)
            worker.is_ready = False
        for path in worker.temporary_files:
            path.unlink(missing_ok=True)
        if not isinstance(report, link.Ready):
            self._count_bad_load(report if isinstance(report, link.Failed) else None)
        elif not self._is_stopping and not worker.is_outdated:
            logger.error("Worker %d (process %d) has ended; starting another", worker.index, worker.pid)
            self.listener.on_restart()
        self.listener.on_losses(worker.give_up_held())
        self._announce()

    async def _listen(self, worker: Worker, reader: asyncio.StreamReader) -> None:
        try:
            while (message := await link.read(reader)) is not None:
                self._receive(worker, message)
        except Exception:
            logger.exception("The front could not act on a worker's frame, which is a bug")
            worker.kill()

    async def _load(self, worker: Worker, reader: asyncio.StreamReader) -> link.Message | None:
        """Have a worker load the model. If its files have changed, the workers with the old ones are replaced too."""
        model, others = self.assignment.model, self.ready
        changed = None
        if others and len(others) + 1 == len(self.workers):  # another load may itself be writing to the folder
            changed = snapshot.first_changed(self._stamps, await asyncio.to_thread(snapshot.data_stamps, model))
        gpus = self.sizing.placement.of_worker(worker.index)
        worker.send(replace(self.assignment, index=worker.index, gpus=gpus, neuron_cores=self.sizing.neuron_cores))
        report = await self._load_report(worker, reader)
        if isinstance(report, link.Ready):
            self._stamps = await asyncio.to_thread(snapshot.data_stamps, model)
            if changed:
                logger.warning("%s has changed, and a new worker has read it; the others are replaced too", changed)
                for other in others:
                    other.is_outdated = True
        return report

    async def _load_report(self, worker: Worker, reader: asyncio.StreamReader) -> link.Message | None:
        """How a worker's load went, or None if it died. One that hangs ends itself, so the time tells the two apart."""
        started, timeout, report = time.monotonic(), self.assignment.settings.load_timeout, None
        try:
            report = await asyncio.wait_for(link.read(reader), timeout + GRACE_SECONDS)
        except asyncio.TimeoutError:
            worker.kill()
        if report is None and time.monotonic() - started >= timeout:
            advice = "The log shows where it was. If it needs longer, raise SAGEMAKER_HF_LOAD_TIMEOUT."
            return link.Failed(f"The model did not load within {timeout:g} s. {advice}", 504)
        return report

    def _count_bad_load(self, report: link.Failed | None) -> None:
        if self._is_stopping:
            return
        failure = StartupError(
            "A worker's process ended while it loaded the model, with no exception. "
            "Unless the log shows a crash, it was probably killed for lack of memory.",
            507,
        )
        if report:
            failure = StartupError(report.message, report.status)
        self._bad_loads += 1
        if not self._has_started or self._bad_loads >= (_MAX_FAILED_LOADS if report else _MAX_LOST_LOADS):
            self.give_up(failure)
        else:
            logger.error("A new worker did not start, and will be tried again. %s", failure)


class Backend:
    """What runs the pools: Multi Model Server, or our own processes."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.failure: asyncio.Future[StartupError] = asyncio.get_running_loop().create_future()
        self.is_stopping = False

    def give_up(self, failure: StartupError) -> None:
        """Nothing can be served any more, so the server should exit."""
        if not self.failure.done():
            self.failure.set_result(failure)

    def pool(self, assignment: link.Assignment, sizing: Sizing) -> Pool:
        raise NotImplementedError

    async def start(self) -> None:
        """Begin to start the server's own process, if it has one. Pools wait for the rest."""

    async def until_started(self) -> None: ...

    async def stop(self) -> None: ...
