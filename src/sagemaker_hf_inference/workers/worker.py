"""One worker as the front sees it: the requests that it holds, its room for more, and whether it makes progress."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.core.messages import Answered, Ended, Event, Running, Started, Streamed, Usage
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.streams import LiveStream
from sagemaker_hf_inference.workers.ticket import Loss, Ticket

GRACE_SECONDS = 2  # for a hung worker to print its traceback and exit by itself
_TIMED_OUT_SHARE = 0.9  # of the timeout, since a worker starts its own timer before we hear from it


class Worker:
    def __init__(
        self, pid: int, index: int, writer: asyncio.StreamWriter, timeout: float, on_usage: Callable[[Usage], None]
    ) -> None:
        self.pid, self.index = pid, index
        self.started = time.time()
        self.is_ready = False
        self.is_outdated = False  # it is then replaced once it holds nothing
        self.batch_size = 1
        self.running: Running | None = None  # as of its latest answer
        self.held: dict[int, Ticket] = {}  # until the worker's last word on each, cancelled ones too
        self.last_taken: int | None = None
        self.temporary_files: list[Path] = []
        self._writer, self._timeout, self._on_usage = writer, timeout, on_usage
        self._untaken: set[int] = set()
        self._offered = 0
        self._heard_at = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def room(self) -> int:
        """How many requests it can be given now. A suspect stays alone, so that another death convicts it."""
        if not self.is_ready or self.is_outdated or any(ticket.is_suspect for ticket in self.held.values()):
            return 0
        return self.batch_size if not self.held else 0 if self._untaken else self._offered

    def send(self, message: link.Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(link.frame(message))

    def hold(self, tickets: Mapping[int, Ticket]) -> None:
        """Count requests as this worker's, however they travel to it."""
        if not self.held:
            self._heard_at = time.monotonic()
        self.held |= tickets
        self._untaken |= tickets.keys()
        for number, ticket in tickets.items():
            ticket.stop_worker = partial(self.send, link.Cancel(number))
        self._watchdog = self._watchdog or asyncio.get_running_loop().call_later(self._timeout, self._check_progress)

    def receive(self, message: link.Message) -> None:
        self._heard_at = time.monotonic()
        if isinstance(message, link.Taken):
            self._untaken.difference_update(message.numbers)
            self.last_taken, self._offered = max(message.numbers), 0
            for number in message.numbers:  # a caller may have left while MMS had the request
                if number not in self.held or self.held[number].answer.done():
                    self.send(link.Cancel(number))
        elif isinstance(message, link.Room):
            self._offered = message.count
        elif isinstance(message, link.Events):
            for event in message.events:
                if ticket := self.held.get(event.number):
                    self._apply(event, ticket)

    def kill(self) -> None:
        """End the process. Its link ends with it, and that is where its requests are dealt with."""
        self.is_ready = False
        if not self._writer.is_closing():  # once it has gone, its pid may be another process's
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._writer.transport.abort()

    def give_up_held(self) -> list[Loss]:
        """Take back all that a dead worker held."""
        if self._watchdog:
            self._watchdog.cancel()
        timed_out = time.monotonic() - self._heard_at >= _TIMED_OUT_SHARE * self._timeout
        held, self.held = self.held, {}
        begun = held.keys() - self._untaken
        for ticket in held.values():
            ticket.stop_worker = None
        return [Loss(ticket, number in begun, begun == {number}, timed_out) for number, ticket in held.items()]

    def _apply(self, event: Event, ticket: Ticket) -> None:
        number = event.number
        if isinstance(event, Answered | Ended):
            del self.held[number]
            ticket.stop_worker = None
        if isinstance(event, Ended) and event.usage:
            self._report(event.usage, ticket)
        if isinstance(event, Answered):
            self._report(event.response.usage, ticket)
            ticket.settle(event.response)
        elif isinstance(event, Started) and ticket.answer.done():
            self.send(link.Cancel(number))
        elif isinstance(event, Started):
            stop = partial(self.send, link.Cancel(number))
            ticket.stream = LiveStream(
                event.head, lambda size: self.send(link.Credit(number, size)), stop, self._timeout
            )
            ticket.timing.usage = event.head.usage  # so far; the metrics wait for the stream's end
            ticket.settle(ticket.stream)
        elif ticket.stream and isinstance(event, Streamed):
            ticket.stream.put(event.piece)
        elif ticket.stream and isinstance(event, Ended):
            ticket.stream.end(event.error)

    def _report(self, usage: Usage, ticket: Ticket) -> None:
        if usage.generation.first_token_at:
            usage.generation.first_token_seconds = usage.generation.first_token_at - ticket.timing.queued_at
        ticket.timing.usage = usage
        self.running = usage.running or self.running
        self._on_usage(usage)

    def _check_progress(self) -> None:
        """Kill a worker that holds requests and has fallen silent, if its own timer has not ended it."""
        self._watchdog, left = None, self._heard_at + self._timeout + GRACE_SECONDS - time.monotonic()
        if self.held and left > 0:
            self._watchdog = asyncio.get_running_loop().call_later(left, self._check_progress)
        elif self.held:
            self.kill()
