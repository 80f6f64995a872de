"""A worker as the front sees it: the requests that it holds, their streams, and whether it makes progress."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import (
    STREAM_BUFFER_BYTES,
    Answered,
    Ended,
    Event,
    Request,
    Response,
    Running,
    Started,
    Streamed,
    Usage,
    error_response,
    piece_size,
)
from sagemaker_hf_inference.workers import link

GRACE_SECONDS = 2  # for a hung worker to print its traceback and exit by itself
_TIMED_OUT_SHARE = 0.9  # of the timeout, since a worker starts its own timer before we hear from it


class LiveStream:
    """Pieces between a worker and a reader. The worker gets credit for what is read, and pauses when it has none."""

    def __init__(
        self, head: Response, give_credit: Callable[[int], None], stop_worker: Callable[[], None], timeout: float
    ) -> None:
        """A reader who leaves a full buffer untouched for `timeout` seconds is dropped."""
        self.head = head
        self._give_credit, self._stop_worker, self._timeout = give_credit, stop_worker, timeout
        self._pieces: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._unread = self._uncredited = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        self._error: InferenceError | None = None
        self._is_open = True

    def put(self, piece: bytes) -> None:
        if self._is_open:
            self._pieces.put_nowait(piece)
            self._unread += piece_size(piece)
            self._update()

    def end(self, error: str | None = None, status: int = 500) -> None:
        """No more will come. The reader still gets what has, and then the error."""
        if self._is_open:
            self._is_open, self._error = False, InferenceError(error, status) if error else None
            self._pieces.put_nowait(None)
            self._update()

    def close(self, reason: str | None = None) -> None:
        """Stop the worker, as the reader wants no more."""
        if self._is_open:
            self._stop_worker()
        self.end(reason)

    async def aclose(self) -> None:
        self.close()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (piece := await self._pieces.get()) is not None:
            self._unread -= piece_size(piece)
            self._uncredited += piece_size(piece)
            self._update()
            yield piece
        if self._error:
            raise self._error

    def _update(self) -> None:
        """Give credit well before the worker runs out, but not for each piece, and time a buffer that is full."""
        if self._stall_timer:
            self._stall_timer.cancel()
        if self._is_open and self._uncredited and self._unread + self._uncredited >= STREAM_BUFFER_BYTES // 2:
            self._give_credit(self._uncredited)
            self._uncredited = 0
        if self._is_open and self._unread >= STREAM_BUFFER_BYTES:
            loop = asyncio.get_running_loop()
            self._stall_timer = loop.call_later(self._timeout, self.close, "The stream was not read in time.")


Answer = Response | LiveStream


@dataclass
class Timing:
    """Where a request's time has gone. It is apart from the entry so that keeping it keeps no body alive."""

    queued_at: float = field(default_factory=lambda: time.monotonic())
    taken_at: float | None = None  # by a worker
    usage: Usage | None = None


@dataclass(eq=False)
class Entry:
    """One request in the front, from the queue to its answer."""

    request: Request
    pin: object = None  # the version of the model that must answer, if not any
    answer: asyncio.Future[Answer] = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    timing: Timing = field(default_factory=Timing)
    attempts: int = 0
    is_suspect: bool = False  # a worker died while it held this one and others
    stream: LiveStream | None = None
    stop_worker: Callable[[], None] | None = None  # set while a worker holds it

    @property
    def size(self) -> int:
        return len(self.request.body)

    def settle(self, answer: Answer) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)

    def refuse(self, message: str, status: int) -> None:
        """Answer with an error, or end the stream with it if that has begun."""
        if self.stream:
            self.stream.close(message)
        self.settle(error_response(InferenceError(message, status)))

    def cancel(self) -> None:
        """Stop the work, as the caller has gone."""
        self.answer.cancel()
        if self.stream:
            self.stream.close()
        elif self.stop_worker:
            self.stop_worker()


@dataclass
class LostRequest:
    """A request that a worker will never answer."""

    entry: Entry
    had_begun: bool = False
    was_alone: bool = False
    timed_out: bool = False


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
        self.held: dict[int, Entry] = {}  # until the worker's last event for each, cancelled ones too
        self.has_taken = False
        self.temporary_files: list[Path] = []
        self._writer, self._timeout, self._on_usage = writer, timeout, on_usage
        self._untaken: set[int] = set()
        self._offered = 0
        self._heard_at = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def room(self) -> int:
        """How many requests it can be given now. A suspect runs alone, to show whether it kills workers."""
        if not self.is_ready or self.is_outdated or any(entry.is_suspect for entry in self.held.values()):
            return 0
        return self.batch_size if not self.held else 0 if self._untaken else self._offered

    def send(self, message: link.Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(link.frame(message))

    def hold(self, entries: Mapping[int, Entry]) -> None:
        """Count requests as this worker's, however they travel to it."""
        if not self.held:
            self._heard_at = time.monotonic()
        self.held |= entries
        self._untaken |= entries.keys()
        for number, entry in entries.items():
            entry.stop_worker = partial(self.send, link.Cancel(number))
        self._watchdog = self._watchdog or asyncio.get_running_loop().call_later(self._timeout, self._check_progress)

    def receive(self, message: link.Message) -> None:
        self._heard_at = time.monotonic()
        if isinstance(message, link.Taken):
            self._untaken.difference_update(message.numbers)
            self.has_taken, self._offered = True, 0
            for number in message.numbers:  # a caller may have left while MMS had the request
                if number not in self.held or self.held[number].answer.done():
                    self.send(link.Cancel(number))
        elif isinstance(message, link.Room):
            self._offered = message.count
        elif isinstance(message, link.Events):
            for event in message.events:
                if entry := self.held.get(event.number):
                    self._apply(event, entry)

    def kill(self) -> None:
        """End the process. Its link ends with it, and that is where its requests are dealt with."""
        self.is_ready = False
        if not self._writer.is_closing():  # once it has gone, its pid may be another process's
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._writer.transport.abort()

    def give_up_held(self) -> list[LostRequest]:
        """Take back all that a dead worker held."""
        if self._watchdog:
            self._watchdog.cancel()
        timed_out = time.monotonic() - self._heard_at >= _TIMED_OUT_SHARE * self._timeout
        held, self.held = self.held, {}
        begun = held.keys() - self._untaken
        for entry in held.values():
            entry.stop_worker = None
        return [LostRequest(entry, number in begun, begun == {number}, timed_out) for number, entry in held.items()]

    def _apply(self, event: Event, entry: Entry) -> None:
        match event:
            case Streamed(_, piece) if entry.stream:
                entry.stream.put(piece)
            case Started(number) if entry.answer.done():
                self.send(link.Cancel(number))
            case Started(number, head):
                stop = partial(self.send, link.Cancel(number))
                entry.stream = LiveStream(head, lambda size: self.send(link.Credit(number, size)), stop, self._timeout)
                entry.timing.usage = head.usage  # so far; the metrics wait for the stream's end
                entry.settle(entry.stream)
            case Answered(number, response):
                self._finish(number, response.usage)
                entry.settle(response)
            case Ended(number, error, usage, status):
                self._finish(number, usage)
                if entry.stream:
                    entry.stream.end(error, status)

    def _finish(self, number: int, usage: Usage | None) -> None:
        entry = self.held.pop(number)
        entry.stop_worker = None
        if usage is None:  # it was cancelled
            return
        if usage.generation.first_token_at:
            usage.generation.first_token_seconds = usage.generation.first_token_at - entry.timing.queued_at
        entry.timing.usage = usage
        self.running = usage.running or self.running
        self._on_usage(usage)

    def _check_progress(self) -> None:
        """Kill a worker that holds requests and has fallen silent, if its own timer has not ended it."""
        self._watchdog, left = None, self._heard_at + self._timeout + GRACE_SECONDS - time.monotonic()
        if self.held and left > 0:
            self._watchdog = asyncio.get_running_loop().call_later(left, self._check_progress)
        elif self.held:
            self.kill()
