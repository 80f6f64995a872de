"""A worker's loop: between the scheduler's turns, read the front's frames and send it the events."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sagemaker_hf_inference.core.messages import Answered, Event, Request, Response
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.process.connection import WorkerLink
from sagemaker_hf_inference.workers.process.watchdog import deadline, gpu_is_broken

if TYPE_CHECKING:
    from sagemaker_hf_inference.handler.scheduler import Scheduler

logger = logging.getLogger(__name__)

_MAX_SPIN_SECONDS = 0.05


class WorkerLoop:
    """All of it runs in the thread that loaded the model, since scripts rely on torch's settings for that thread."""

    def __init__(self, front: WorkerLink, scheduler: "Scheduler", timeout: float) -> None:
        self._front, self._scheduler, self._timeout = front, scheduler, timeout
        self._last_taken = -1
        self._offered = 0  # the room that the front believes in
        self._expects_more = False  # from an offer of room until the front's release

    def run_forever(self) -> None:
        while True:
            self._read()
            self._send(_take_turn(self._scheduler, self._timeout))

    def run_call(self, submit: link.Submit, after_turn: Callable[[], None]) -> list[Event]:
        """Work on a call from MMS, and give the events for its reply.

        MMS carries one reply for a call, and gives a worker one call at a time. So once an event would have to wait
        for other work, or there is room for more, the link carries everything. The call stays open meanwhile, so that
        MMS sends no other.
        """
        self._take(submit)
        uses_link = False
        while True:
            events = _take_turn(self._scheduler, self._timeout)
            if not (uses_link or len(self._scheduler)):
                return events
            uses_link |= bool(events) or self._scheduler.room > 0
            self._send(events)
            if uses_link:
                after_turn()
            if not (len(self._scheduler) or self._expects_more):
                return []
            self._read()
            if not (len(self._scheduler) or self._scheduler.has_work or self._expects_more):
                return []

    def _read(self) -> None:
        """Act on the frames that have come. With nothing to do, wait for one, but not so long as to seem hung."""
        self._listen_while_device_works()
        seconds = 0 if self._scheduler.has_work else self._timeout / 2 if len(self._scheduler) else None
        while self._front.has_message(seconds):
            seconds = 0
            match message := self._front.receive():
                case link.Submit():
                    self._take(message)
                case link.Cancel(number):
                    with deadline(self._timeout):  # closing a stream runs the script's code
                        self._scheduler.cancel(number)
                case link.Credit(number, size):
                    self._scheduler.credit(number, size)
                case link.Release(number) if number == self._last_taken:
                    self._expects_more = False

    def _listen_while_device_works(self) -> None:
        """Wait for the device or the next requests. Both may be far nearer than a sleep's least length."""
        until = time.monotonic() + _MAX_SPIN_SECONDS
        while self._scheduler.waits_for_device and not self._front.has_message() and time.monotonic() < until:
            pass

    def _take(self, submit: link.Submit) -> None:
        self._front.send(link.Taken(list(submit.requests)))
        self._last_taken, self._offered = max(submit.requests), 0
        self._scheduler.submit(submit.requests)

    def _send(self, events: list[Event]) -> None:
        """Send a turn's events, and the room that is left if that is news, or if there is no other sign of progress."""
        if events:
            self._front.send(link.Events(events))
        if len(self._scheduler) and (self._scheduler.room != self._offered or not events):
            self._offered = self._scheduler.room
            self._expects_more |= self._offered > 0
            self._front.send(link.Room(self._offered))


def answer_whole(scheduler: "Scheduler", requests: Sequence[Request], timeout: float) -> list[Response]:
    """A whole response for each request, where there is no front."""
    scheduler.submit({number: replace(request, wants_whole=True) for number, request in enumerate(requests)})
    responses: dict[int, Response] = {}
    while len(scheduler):
        responses |= {one.number: one.response for one in _take_turn(scheduler, timeout) if isinstance(one, Answered)}
    return [responses[number] for number in range(len(requests))]


def _take_turn(scheduler: "Scheduler", timeout: float) -> list[Event]:
    """One turn, under the timer that ends a process which makes no progress."""
    with deadline(timeout):
        events = scheduler.step()
        if any(map(_is_failure, events)) and gpu_is_broken():
            # Without an answer, so that the front tries each request again on a sound worker.
            logger.error("The CUDA context is broken, which only a new process mends")
            os._exit(1)
    return events


def _is_failure(event: Event) -> bool:
    return event.response.status >= 400 if isinstance(event, Answered) else bool(getattr(event, "error", None))
