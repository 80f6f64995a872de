"""A loaded worker's loop: it passes the front's frames to the scheduler, and runs its steps under a watchdog."""

import faulthandler
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sagemaker_hf_inference.core.messages import Answered, Event, Request, Response
from sagemaker_hf_inference.workers import link

if TYPE_CHECKING:
    from sagemaker_hf_inference.handler.scheduler import Scheduler
    from sagemaker_hf_inference.handler.service import HandlerService

logger = logging.getLogger(__package__)

_MAX_SPIN_SECONDS = 0.05
_SLACK_SECONDS = 0.1  # by which a step may outlast the timeout
_BROKEN = "The CUDA context is broken, which only a new process mends"


class WorkerLoop:
    """Between the scheduler's steps, reads the front's frames and sends it the events.

    All of it runs in the thread that loaded the model, since scripts rely on torch's settings for that thread.
    """

    def __init__(self, front: link.WorkerEnd, service: "HandlerService") -> None:
        self.service, self._front, self._scheduler = service, front, _scheduler_for(service)
        self.batch_size = self._scheduler.batch_size
        self._watchdog = _Watchdog(service.settings.timeout)
        self._offered = 0  # the room that the front believes in
        self._is_released = False  # from the front's leave to return to MMS, until MMS's next call
        service.hooks.loop.on_wake = front.wake

    def run_forever(self) -> None:
        while True:
            self._read()
            self._send(_step(self._scheduler, self._watchdog))

    def run_call(self, submit: link.Submit, after_step: Callable[[list[Event]], None]) -> None:
        """Work on a call from MMS, and on all that the link brings after it, until the front's release.

        MMS carries one reply for a call, and gives a worker one call at a time. So the answers go by the link, and the
        call stays open, which keeps MMS from sending another.
        """
        self._take(submit)
        self._is_released = False
        while len(self._scheduler) or not self._is_released:
            self._send(events := _step(self._scheduler, self._watchdog))
            after_step(events)
            if len(self._scheduler) or not self._is_released:
                self._read()
        self._watchdog.stop()

    def _read(self) -> None:
        """Act on the frames that have come. With nothing to do, wait for one or an async hook, but do not seem hung."""
        self._listen_while_device_works()
        seconds = 0 if self._scheduler.has_work else _time_to_sleep(self._scheduler) if len(self._scheduler) else None
        if seconds != 0 and not self._front.stirs_within(min(seconds or _SLACK_SECONDS, _SLACK_SECONDS)):
            self._watchdog.stop()
            seconds = seconds and max(0, seconds - _SLACK_SECONDS)
        while self._front.has_message(seconds):
            seconds = 0
            match message := self._front.receive():
                case link.Submit():
                    self._take(message)
                case link.Cancel(number):
                    self._watchdog.feed()  # closing a stream runs the script's code
                    self._scheduler.cancel(number)
                case link.Credit(number, size):
                    self._scheduler.credit(number, size)
                case link.Release():
                    self._is_released = True

    def _listen_while_device_works(self) -> None:
        """Wait for the device or the next requests. Both may be far nearer than a sleep's least length."""
        until = time.monotonic() + _MAX_SPIN_SECONDS
        while self._scheduler.waits_for_device and not self._front.has_message() and time.monotonic() < until:
            pass

    def _take(self, submit: link.Submit) -> None:
        self._front.send(link.Taken(list(submit.requests)))
        self._offered = 0
        self._scheduler.submit(submit.requests)

    def _send(self, events: list[Event]) -> None:
        """Send a step's events, and the room that is left if that is news, or if there is no other sign of progress."""
        if events:
            self._front.send(link.Events(events))
        if len(self._scheduler) and (self._scheduler.room != self._offered or not events):
            self._offered = self._scheduler.room
            self._front.send(link.Room(self._offered))


def answer_whole(service: "HandlerService", requests: Sequence[Request], *, may_exit: bool = True) -> list[Response]:
    """A whole response for each request, where there is no front.

    Without `may_exit`, as in a user's own process, a hang is left alone and a broken GPU raises.
    """
    from sagemaker_hf_inference.handler.scheduler import Scheduler

    scheduler = _scheduler_for(service) if may_exit else Scheduler(service)
    scheduler.submit({number: replace(request, wants_whole=True) for number, request in enumerate(requests)})
    responses: dict[int, Response] = {}
    while len(scheduler):
        if not scheduler.has_work:
            service.hooks.loop.sleep(_time_to_sleep(scheduler))
        with deadline(service.settings.timeout) if may_exit else nullcontext():
            if _has_broken_gpu(events := scheduler.step()):
                raise RuntimeError(_BROKEN)
        responses |= {one.number: one.response for one in events if isinstance(one, Answered)}
    return [responses[number] for number in range(len(requests))]


def _time_to_sleep(scheduler: "Scheduler") -> float:
    return max(0, min(scheduler.seconds_to_deadline, scheduler.settings.timeout / 2))


class _Watchdog:
    """Past the timeout since it was last fed, it prints where each thread is and exits, even from a hang in C.

    Setting its timer starts a thread, which takes as long as a small request. So that is done only now and then.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._set_at = timeout, -math.inf

    def feed(self) -> None:
        if (now := time.monotonic()) - self._set_at > _SLACK_SECONDS:
            faulthandler.dump_traceback_later(self._timeout + _SLACK_SECONDS, exit=True, file=2)
            self._set_at = now

    def stop(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._set_at = -math.inf


def _step(scheduler: "Scheduler", watchdog: _Watchdog) -> list[Event]:
    watchdog.feed()
    events = scheduler.step()
    if _has_broken_gpu(events):
        # Without an answer, so that the front tries each request again on a sound worker.
        logger.error(_BROKEN)
        os._exit(1)
    watchdog.feed()  # for sending them
    return events


def _is_failure(event: Event) -> bool:
    return event.response.status >= 400 if isinstance(event, Answered) else bool(getattr(event, "error", None))


def _scheduler_for(service: "HandlerService") -> "Scheduler":
    from sagemaker_hf_inference.handler.scheduler import Scheduler

    service.hooks.loop.if_blocked(service.settings.timeout, _exit_as_blocked)
    return Scheduler(service)


def _exit_as_blocked() -> None:
    logger.error("An async hook has blocked the event loop for longer than the timeout. Each thread is at:")
    faulthandler.dump_traceback(file=2)
    os._exit(1)


def _has_broken_gpu(events: list[Event]) -> bool:
    """Whether every CUDA call now fails, as after an illegal access or a failed assertion on the device."""
    torch = sys.modules.get("torch")
    try:
        if torch and any(map(_is_failure, events)) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Past `seconds`, print where each thread is and exit. It needs no GIL, so it also ends a hang in C."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
