"""Which of a worker's requests goes next. It is plain synchronous code: requests in, one time slice's events out.

Small requests are answered together, as one job. Each large request and each stream is a job of its own. The small job
gets every other time slice, and the rest share the others round robin. Quick pieces of several streams fit in one.
All that wait for a generator share one slice too, in which it takes a step for all of them.
While a GPU runs the small job's batch, the next small job is opened and tokenized.
A job that waits for an async hook gives up its place, and joins those that wait for a generator.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import filterfalse
from typing import Literal

from sagemaker_hf_inference.core.coroutines import READY, DeviceFuture, Future, drive
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import (
    Answered,
    Ended,
    Event,
    Mode,
    Request,
    Response,
    Started,
    Streamed,
    error_response,
    piece_size,
)
from sagemaker_hf_inference.core.settings import LONGER_TIMEOUT
from sagemaker_hf_inference.handler.jobs import Job, StreamJob, is_asleep
from sagemaker_hf_inference.handler.request import RequestState, Stream
from sagemaker_hf_inference.handler.service import HandlerService

_SLICE_SECONDS = 0.05  # a time slice ends at the first yield after this
_MAX_SMALL_COST = 2  # calls of the model
# Shares of what one request may cost. Each is within the limits, but many heavy ones would not fit in memory.
_MAX_SHARE_TOGETHER, _MAX_SHARE_OF_LARGE = 0.25, 1

_Runnable = Job | StreamJob | Literal["generation"]  # the last stands for all that wait for a generator


class Scheduler:
    def __init__(self, service: HandlerService, clock: Callable[[], float] = time.monotonic) -> None:
        self._service, self.settings, self._clock = service, service.settings, clock
        service.hooks.loop.clock.now = clock
        self._preprocesses_ahead = bool(service.hooks.preprocess and service.hooks.preprocess.is_async)
        self._waiting: dict[int, Request] = {}
        self._states: dict[int, RequestState] = {}  # of all that have been opened, until their last events
        self._opening: list[Job] = []  # each has one request, which is in preprocess_fn or waits for a place after it
        self._small: Job | None = None
        self._on_device: Job | None = None  # the small job before that one, whose batch has gone to the device
        self._large: list[Job] = []  # oldest first
        self._generating: list[Job] = []
        self._streams: dict[int, StreamJob] = {}
        self._round: deque[_Runnable] = deque()
        self._small_goes_next = True
        self._stream_seconds = 0.0  # since the small job last ran
        self._events: list[Event] = []

    def __len__(self) -> int:
        """The requests that it holds."""
        return len(self._waiting) + sum(len(job.numbers) for job in self._jobs) + len(self._streams)

    @property
    def batch_size(self) -> int:
        """How many requests it takes at once."""
        return self.settings.batch_size if self._mode.batches or self._mode.awaits else 1

    @property
    def room(self) -> int:
        """How many more requests it could start on at its next step."""
        if self._waiting or not (self._preprocesses_ahead or self._may_open):
            return 0
        return max(0, min(self.batch_size, 2 * self.settings.batch_size - len(self)))

    @property
    def has_work(self) -> bool:
        """Whether `step` would do anything. If not, all that it holds waits for a reader or an async hook."""
        if self._events or any(job.credit > 0 and not is_asleep(job) for job in self._streams.values()):
            return True
        if self._is_exclusive:
            return False
        if not self._mode.awaits:
            return bool(self._waiting or self._jobs)
        if self._small or self._on_device or self._large or not all(map(is_asleep, self._generating)):
            return True
        if self.seconds_to_deadline <= 0 or (self._preprocesses_ahead and self._may_take):
            return True
        return (self._may_take or not all(map(is_asleep, self._opening))) and self._may_open

    @property
    def seconds_to_deadline(self) -> float:
        """For how long it needs no step, unless a request comes or an async hook wakes it."""
        return min((left for left, *_ in self._times_left()), default=math.inf)

    @property
    def waits_for_device(self) -> bool:
        """Whether `step` would only block, and new requests could be worked on meanwhile."""
        future = self._on_device and self._on_device.in_flight
        return bool(future and self.room and not self._events and not future.done())

    def submit(self, requests: Mapping[int, Request]) -> None:
        self._waiting |= requests

    def credit(self, number: int, size: int) -> None:
        """Let a stream go on by as much as its reader has read."""
        if job := self._streams.get(number):
            job.credit += size

    def cancel(self, number: int) -> None:
        """Drop a request, wherever it is. One that has had its last event is left alone."""
        if job := self._close_stream(number):
            self._events.append(Ended(number, usage=job.stream.head.usage))
        elif self._waiting.pop(number, None) or any(self._drop(job, number) for job in self._jobs):
            self._events.append(Ended(number))
        self._close(number)

    def step(self) -> list[Event]:
        """Run one time slice, and give the events since the last."""
        if self._mode.awaits:
            for late, number in [(job, number) for left, job, number in self._times_left() if left <= 0]:
                self._time_out(late, number)
            while self._preprocesses_ahead and self._may_take:  # so that they wait while others are worked on
                self._preprocess(self._take())
        if self._waiting or self._opening:
            self._open_waiting()
        job, started = self._next_job(), self._clock()
        if isinstance(job, StreamJob):
            self._drive([job])
            self._pull(job)
            self._stream_seconds += self._clock() - started
            self._small_goes_next = self._stream_seconds >= _SLICE_SECONDS or not self._round
        elif job == "generation":
            self._small_goes_next, self._stream_seconds = True, 0
            self._generate()
        elif job:
            self._small_goes_next, self._stream_seconds = job not in (self._small, self._on_device), 0
            self._advance(job)
        if self._small and self._small.in_flight and not self._on_device:
            self._on_device, self._small = self._small, None
        if not len(self):
            self._round.clear()
            self._service.on_idle()
        events, self._events = self._events, []
        for event in events:
            if isinstance(event, Answered | Ended):
                self._close(event.number)
            if isinstance(event, Answered):
                self._service.report_running(event.response.usage, has_succeeded=event.response.status < 400)
            elif isinstance(event, Ended) and event.usage:
                self._service.report_running(event.usage, has_succeeded=not event.error)
        return events

    @property
    def _mode(self) -> Mode:
        return self._service.mode

    @property
    def _opened(self) -> list[Job]:
        return [*filter(None, (self._on_device, self._small)), *self._large, *self._generating]

    @property
    def _jobs(self) -> list[Job]:
        return self._opened + self._opening

    @property
    def _has_only_small(self) -> bool:
        return not (self._large or self._generating or self._streams)

    @property
    def _is_exclusive(self) -> bool:
        """Whether a stream runs whose script must not see another request before its end."""
        return bool(self._streams) and self._mode.exclusive is not None

    @property
    def _may_open(self) -> bool:
        if self._small or self._is_exclusive or (self._jobs and self._mode.exclusive == "request"):
            return False
        if self._generating and not (self._mode.generates or self._mode.awaits):  # it is about to stream
            return False
        return sum(one.estimate.used_share for job in self._opened for one in job.numbers) <= _MAX_SHARE_OF_LARGE

    @property
    def _may_take(self) -> bool:
        """Whether a request waits, and the bound on those in async hooks lets it start."""
        most = 2 * self.settings.batch_size + len(self._waiting)
        return bool(self._waiting) and not (self._mode.awaits and len(self) >= most)

    def _take(self) -> Job:
        number = next(iter(self._waiting))
        state = self._states[number] = self._service.open(self._waiting.pop(number))
        self._opening.append(job := Job({state: number}, self._service.preprocess(state), future=READY))
        return job

    def _preprocess(self, job: Job) -> bool:
        """Go on with a request's preprocessing, and say whether that has ended."""
        started = self._clock()
        future = next(job.work, None)
        job.future = future if isinstance(future, Future) else READY
        job.seconds += self._clock() - started
        return future is None

    def _open_waiting(self) -> None:
        """Preprocess what waits, until there is a batch of small requests, or no memory for more."""
        small: dict[RequestState, int] = {}
        share, seconds = 0.0, 0.0
        size = self.batch_size if self._mode.batches else 1
        while len(small) < size and share <= _MAX_SHARE_TOGETHER:
            ready = next(filterfalse(is_asleep, self._opening), None)
            if not ((ready or self._may_take) and self._may_open):
                break
            if not self._preprocess(job := ready or self._take()):
                continue
            self._opening.remove(job)
            (state,) = job.numbers
            if self._mode.generates and not self._mode.overlaps:
                self._generating.append(Job(job.numbers, self._service.answer([state]), 0, job.seconds, READY))
            elif (cost := self._service.cost_of(state)) > _MAX_SMALL_COST:
                self._large.append(Job(job.numbers, self._service.answer([state]), cost, job.seconds))
            else:
                small |= job.numbers
                share, seconds = share + state.estimate.used_share, seconds + job.seconds
        if small:
            self._small = Job(small, self._service.answer(list(small)), seconds=seconds / len(small))

    def _next_job(self) -> _Runnable | None:
        """The small job, or else the next of a round: the cheapest large one, the oldest, each stream, generation."""
        streams = [job for job in self._streams.values() if job.credit > 0]
        if self._is_exclusive:
            return next(iter(streams), None)
        if self._on_device:  # the device gets its next batch before the last one's answers are written
            return (
                self._small if self._small and not self._small.in_flight and self._has_only_small else self._on_device
            )
        if self._small and self._small_goes_next:
            return self._small
        large = [min(self._large, key=lambda job: job.cost), self._large[0]] if self._large else []
        ready: list[_Runnable] = [*dict.fromkeys(large), *(job for job in streams if not job.future)]
        parked: list[Job | StreamJob] = [*self._generating, *(job for job in streams if job.future)]
        ready += [] if all(map(is_asleep, parked)) else ["generation"]
        self._round = deque(job for job in self._round if job in ready) or deque(ready)
        return self._round.popleft() if self._round else self._small

    def _generate(self) -> None:
        """Start the new jobs, take one step for all, and resume those whose futures are done."""
        for job in [job for job in self._generating if job.future is READY and not self._mode.awaits]:
            if not self._is_exclusive:
                self._advance(job)
        parked: list[Job | StreamJob] = [*self._generating, *(job for job in self._streams.values() if job.credit > 0)]
        self._drive(parked)
        if self._mode.awaits:  # each may run a blocking hook, and all in one step could pass the worker's timeout
            started = self._clock()
            for one in sorted((one for one in parked if one.future and one.future.done()), key=lambda one: one.ran_at):
                self._advance(one) if isinstance(one, Job) else self._pull_ready(one)
                one.ran_at = self._clock()
                if one.ran_at - started >= _SLICE_SECONDS:
                    break
            return
        for job in list(self._generating):
            if job.future and job.future is not READY and job.future.done() and not self._is_exclusive:
                self._advance(job)
            else:
                self._check_deadline(job)
        for stream in list(self._streams.values()):
            self._pull_ready(stream)

    def _pull_ready(self, stream: StreamJob) -> None:
        started = self._clock()
        while self._streams.get(stream.number) and stream.credit > 0 and stream.future and stream.future.done():
            self._pull(stream)
            if self._clock() - started >= _SLICE_SECONDS:
                break

    def _drive(self, jobs: Sequence[Job | StreamJob]) -> None:
        waiting, started = [job for job in jobs if job.future and not job.future.is_external], self._clock()
        with self._service.hooks.loop.turn if waiting else nullcontext():
            drive(job.future for job in waiting if job.future)
        for job in waiting:
            job.seconds += (self._clock() - started) / len(waiting)

    def _advance(self, job: Job) -> None:
        started, count = self._clock(), len(job.numbers)
        job.future, job.in_flight = job.future and READY, None
        for done in job.work:
            if isinstance(done, DeviceFuture):
                if job is self._small and self._has_only_small and self._mode.exclusive != "request":
                    job.in_flight = done
                    break
                continue
            if isinstance(done, Future):
                self._park(job, done)
                break
            # Once the model has run, the answers that are left are quick, and should not wait for another job.
            goes_on = self._deliver(job, *done) if done else self._clock() - started < _SLICE_SECONDS
            if not goes_on:
                break
        job.seconds += (self._clock() - started) / count
        self._check_deadline(job)
        self._remove_if_done(job)
        self._reassess(job)

    def _park(self, job: Job, future: Future) -> None:
        """Have a job wait with the others that generate, which frees its place."""
        if not job.future:
            self._remove(job)
            self._generating.append(job)
        job.future = future

    def _check_deadline(self, job: Job) -> None:
        for number in list(job.numbers.values()) if job.seconds > self.settings.timeout else ():
            self._time_out(job, number)

    def _times_left(self) -> Iterator[tuple[float, Job | StreamJob, int]]:
        """For each request of an async script. Its own waits count, and not the time that other requests take."""
        if not self._mode.awaits:
            return
        clock, timeout = self._service.hooks.loop.clock, self.settings.timeout
        for job in self._jobs:
            for state, number in job.numbers.items():
                yield timeout - job.seconds - state.waits.seconds(clock), job, number
        for one in filter(is_asleep, self._streams.values()):
            yield timeout - (one.collected is not None) * one.seconds - one.state.waits.seconds(clock), one, one.number

    def _time_out(self, job: Job | StreamJob, number: int) -> None:
        if isinstance(job, StreamJob):
            self._close_stream(number)
            self._events.append(job.last_event(self._timeout_error()))
        else:
            self._drop(job, number)
            self._events.append(Answered(number, error_response(self._timeout_error())))

    def _reassess(self, job: Job) -> None:
        """Count a job as large once all its requests have proved large. A hook's cost shows only as it runs."""
        if (passes := min((state.passes for state in job.numbers), default=0)) > _MAX_SMALL_COST:
            job.cost = max(job.cost, passes)
            if job is self._small:
                self._small = None
                self._large.append(job)

    def _deliver(self, job: Job, state: RequestState, answer: Response | Stream) -> bool:
        """Pass an answer on, and say whether the job may keep its time slice."""
        number = job.numbers.pop(state, None)
        state.release()
        if isinstance(answer, Response):
            self._events += [] if number is None else [Answered(number, answer)]
            return True
        assert number is not None, "only a request that is still wanted reaches its postprocess_fn"
        collected = bytearray() if state.request.wants_whole else None
        self._streams[number] = StreamJob(number, state, answer, collected, job.seconds, job.future and READY)
        if collected is None:
            self._events.append(Started(number, answer.head))
        return False

    def _pull(self, job: StreamJob) -> None:
        """Make a stream's next piece. A collected stream has one deadline, and any other has one for each piece."""
        started = self._clock()
        if job.future and not job.future.done():
            return
        job.future = job.future and READY
        try:
            if isinstance(piece := next(job.stream.pieces, None), Future):
                job.future = piece
            elif piece is None:
                del self._streams[job.number]
                self._events.append(job.last_event())
            elif job.collected is None:
                job.credit -= piece_size(piece)
                job.state.waits.forget()
                self._events.append(Streamed(job.number, piece))
            else:
                job.collected += piece
                job.seconds += self._clock() - started
                Limit.ANSWER_BYTES.check(len(job.collected), self.settings)
                if job.seconds > self.settings.timeout:
                    raise self._timeout_error()
        except InferenceError as error:
            self._close_stream(job.number)
            self._events.append(job.last_event(error))

    def _close(self, number: int) -> None:
        if state := self._states.pop(number, None):
            state.close()

    def _close_stream(self, number: int) -> StreamJob | None:
        if job := self._streams.pop(number, None):
            with suppress(InferenceError):  # which has been logged
                job.stream.pieces.close()
        return job

    def _drop(self, job: Job, number: int) -> bool:
        """Take a request out of a job, and say whether it was there."""
        if state := next((state for state, own in job.numbers.items() if own == number), None):
            state.is_dropped = True
            state.release()
            del job.numbers[state]
            self._remove_if_done(job)
        return state is not None

    def _remove_if_done(self, job: Job) -> None:
        if not job.numbers:
            job.work.close()
            self._remove(job)

    def _remove(self, job: Job) -> None:
        self._small, self._on_device = (None if job is other else other for other in (self._small, self._on_device))
        self._large = [other for other in self._large if other is not job]
        self._generating = [other for other in self._generating if other is not job]
        self._opening = [other for other in self._opening if other is not job]

    def _timeout_error(self) -> InferenceError:
        return InferenceError(
            f"The request took more than {self.settings.timeout:g} s, and was stopped. "
            f"Send less at a time, or {LONGER_TIMEOUT}.",
            504,
        )
