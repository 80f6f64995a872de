"""A pool whose one worker is the test's own thread, so that a debugger, coverage and mocks reach the hooks."""

import asyncio
import os
import threading
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, cast

from sagemaker_hf_inference.handler.scheduler import Scheduler
from sagemaker_hf_inference.handler.service import HandlerService
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.pool import Pool
from sagemaker_hf_inference.workers.sizing import Sizing
from sagemaker_hf_inference.workers.supervisor import Supervisor
from sagemaker_hf_inference.workers.worker import Worker


class _ThreadWorker(Worker):
    """Has a queue in the place of a socket."""

    inbox: SimpleQueue[link.Message | None]

    def send(self, message: link.Message) -> None:
        self.inbox.put(message)

    def kill(self) -> None:
        """A hook that makes no progress is left alone, as it may be at a breakpoint."""


class ThreadPool(Pool):
    def __init__(self, assignment: link.Assignment, supervisor: Supervisor, service: HandlerService) -> None:
        """Call this in the front's event loop."""
        super().__init__(assignment, Sizing(1, assignment.threads), supervisor)
        self.description, self._scheduler, self._loop = (
            service.description,
            Scheduler(service),
            asyncio.get_running_loop(),
        )
        self._worker = _ThreadWorker(
            os.getpid(), 0, cast(Any, None), assignment.settings.timeout, lambda usage: self.listener.on_usage(usage)
        )
        self._worker.inbox, self._worker.is_ready = SimpleQueue(), True
        service.hooks.loop.on_wake = partial(self._worker.inbox.put, None)
        self.workers.append(self._worker)
        self.resume()

    def pause(self) -> None:
        """Leave requests in the queue, so that they make one batch."""
        self._worker.batch_size = 0

    def resume(self) -> None:
        self._worker.batch_size = self._scheduler.batch_size
        self._announce()

    def work_until(self, done: Future[Any]) -> None:
        """Be the worker, in the calling thread."""
        inbox, scheduler = self._worker.inbox, self._scheduler
        done.add_done_callback(lambda _: inbox.put(None))
        while not (done.done() and inbox.empty() and not scheduler.has_work):
            if scheduler.has_work and inbox.empty():
                self._tell(link.Events(scheduler.step()))
                continue
            try:
                message = inbox.get(timeout=min(max(scheduler.seconds_to_deadline, 0), threading.TIMEOUT_MAX))
            except Empty:
                continue
            match message:
                case link.Submit(requests):
                    self._tell(link.Taken(list(requests)))
                    scheduler.submit(requests)
                case link.Cancel(number):
                    scheduler.cancel(number)
                case link.Credit(number, size):
                    scheduler.credit(number, size)

    def _tell(self, message: link.Message) -> None:
        """Give the front a copy, as the socket would."""
        self._loop.call_soon_threadsafe(self._receive, self._worker, link.decode(link.encode(message)))

    async def _launch(self, workers: int) -> None:
        """There is no process to start."""

    async def _end_processes(self) -> None:
        """Nor one to end."""
