"""`--batch-hooks`: run several requests' unchanged hooks overlapped, so that their model calls share batches.

Each request's hooks run in a fiber until they call a model. When all are suspended, the worker's own thread runs their
rows together, and resumes them one by one. In an async script, requests reach the model at different times, and so
those of all jobs share their calls.
"""

import logging
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sagemaker_hf_inference.core.coroutines import (
    Coro,
    Fiber,
    Future,
    Interrupted,
    ThreadSettings,
    any_of,
    raise_if_interrupted,
)
from sagemaker_hf_inference.core.messages import Mode
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.base import Arrays, first_line
from sagemaker_hf_inference.engines.batching import count_sub_batches, sub_batches
from sagemaker_hf_inference.engines.discovery import find_within
from sagemaker_hf_inference.engines.substitutes import WatchedEngine, this_thread
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.event_loop import EventLoop, wrap_task
from sagemaker_hf_inference.handler.mode import AFTER_MODEL_CHANGE
from sagemaker_hf_inference.handler.request import RequestState, Stream
from sagemaker_hf_inference.tasks import caller

logger = logging.getLogger(__name__)

Work = tuple[RequestState, Callable[[], Any]]  # the hooks of a request, or of one of its lines
Overlapping = Generator[tuple[RequestState, Any] | Future | None, None, None]  # a coroutine that also yields results

_MAX_SMALL_CALL = 2  # sub-batches; a larger call waits until no small one does
_BATCHES_OF_FIBERS = 4  # past so many fibers, each job has only one
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()), threading.Semaphore)


class _Restart(Interrupted):
    """The hooks must start again, as it cannot be told which model they meant to call."""


@dataclass(eq=False)
class _ModelCall:
    engine: WatchedEngine
    rows: Sequence[Arrays]
    passes: float
    outputs: dict[int, Arrays] = field(default_factory=dict)  # by row; some are missing if their batch failed


@dataclass(eq=False)
class _Execution:
    """One piece of work in its fiber."""

    state: RequestState
    fiber: Fiber
    values: Generator[Any, None, None] = field(init=False)  # what it suspends with, a stream's pieces included
    result: Any = None
    may_suspend: bool = True
    has_suspended: bool = False
    is_in_hooks: bool = True  # until they have returned, after which they cannot start again


_Waiting = dict[_Execution, _ModelCall | Future]


class HookBatcher:
    def __init__(self, settings: Settings, context: Context, loop: EventLoop, holders: list[Any]) -> None:
        """`holders` are the script's model and globals. Make this in the thread that loaded them."""
        self.changed_mode: Mode | None = None
        self.around_wait: Callable[[], AbstractContextManager[object]] = nullcontext  # for `check` to look on
        self._settings, self._context, self._thread_settings = settings, context, ThreadSettings()
        self._holders, self._loop = holders, loop
        self.find_locks()
        self._pooled: _Waiting = {}  # the model calls of an async script
        self._run_pooled = partial(next, self._pooled_batches())
        self._idle: list[Fiber] = []
        self._busy = 0
        self._current: _Execution  # only one runs at any moment
        self._has_warned_of_stall = False

    def find_locks(self) -> None:
        """Call it again when the script may have made more."""
        self._locks = find_within(self._holders, _LOCK_TYPES)

    def overlap(self, work: Iterable[Work]) -> Overlapping:
        """Do all the work, a batch of it at a time."""
        pending, size = (one for one in work if not one[0].is_dropped), self._settings.batch_size
        waiting: _Waiting = {}
        try:
            while True:
                has_room = not waiting or (len(waiting) < size and self._busy < _BATCHES_OF_FIBERS * size)
                if has_room and (following := next(pending, None)):
                    yield from self._resume(self._start(*following), waiting)
                    continue
                if not waiting:
                    return
                if ready := list(calls := _next_batch(waiting)):
                    yield from self._run_batch(calls)
                else:  # all wait for a generator or an async hook
                    futures = {one: future for one, future in waiting.items() if isinstance(future, Future)}
                    if not (ready := [one for one in futures if one.state.is_dropped or futures[one].done()]):
                        a_drop = Future(lambda: any(one.state.is_dropped for one in waiting), is_external=True)
                        yield any_of([*futures.values(), a_drop])
                for execution in ready:
                    del waiting[execution]
                    yield from self._resume(execution, waiting)
        finally:
            for execution in waiting:
                execution.values.close()

    def _start(self, state: RequestState, work: Callable[[], Any]) -> _Execution:
        fiber = self._idle.pop() if self._idle else Fiber(self._settings.stall_seconds, self._report_stall)
        fiber.may_suspend = self._may_suspend
        execution = _Execution(state, fiber)
        execution.values = self._values_of(execution, work)
        return execution

    def _values_of(self, execution: _Execution, work: Callable[[], Any]) -> Generator[Any, None, None]:
        """Run the fiber, and point the context and the guards at its request again whenever it is resumed."""
        self._current = execution
        self._busy += 1
        try:
            with closing(execution.fiber.run(partial(self._thread_settings.run, partial(self._main, work)))) as values:
                for value in values:
                    is_awaiting = isinstance(value, Future) and value.is_external
                    is_at_model = isinstance(value, _ModelCall | Future) and not is_awaiting
                    ours = self._context.request_processor, caller.current
                    try:
                        with self.around_wait() if is_at_model else nullcontext():
                            yield value
                    finally:
                        self._context.request_processor, caller.current = ours
                        self._current = execution
                        execution.has_suspended |= not is_awaiting
        finally:
            self._busy -= 1
            self._idle.append(execution.fiber)
            del self._current  # which would keep a large body alive

    def _resume(self, execution: _Execution, waiting: _Waiting) -> Overlapping:
        """Let the hooks go on until they wait, and add them to `waiting`, or until they have a result."""
        if execution.state.is_dropped:
            execution.values.close()
            return
        if isinstance(value := next(execution.values, None), _ModelCall | Future):
            waiting[execution] = value
        elif isinstance(value, Stream):
            yield execution.state, Stream(value.head, execution.values)
        else:
            yield execution.state, execution.result
        yield None

    def _pooled_batches(self) -> Coro[None]:
        while True:
            yield from self._run_batch(calls := _next_batch(self._pooled))
            for execution in calls:
                self._pooled.pop(execution, None)
            calls.clear()
            yield None

    def _run_batch(self, calls: dict[_Execution, _ModelCall]) -> Coro[None]:
        for engine in dict.fromkeys(call.engine for call in calls.values()):
            yield from self._run_calls(engine, {one: call for one, call in calls.items() if call.engine is engine})

    def _run_calls(self, engine: WatchedEngine, calls: dict[_Execution, _ModelCall]) -> Coro[None]:
        """Run the rows of these calls by length, in sub-batches, and leave the outputs with each call."""
        entries = [(one.state, call, index) for one, call in calls.items() for index in range(len(call.rows))]
        entries.sort(key=lambda entry: engine.tokens_in(entry[1].rows[entry[2]]))
        for part in sub_batches([call.rows[index] for _, call, index in entries], engine, self._settings.batch_tokens):
            if not engine.is_current():
                self._restart_alone(calls)
                return
            wanted = [(call, index) for state, call, index in entries[part] if not state.is_dropped]
            rows = [call.rows[index] for call, index in wanted]
            try:
                results = engine.run_unchecked(engine.inner.run_rows, rows) if rows else []
            except Exception as error:  # each caller then runs its own rows, and has only its own failure
                logger.debug("A shared batch failed: %s", first_line(error))
            else:
                for (call, index), outputs in zip(wanted, results, strict=True):
                    call.outputs[index] = outputs
            yield None

    def _restart_alone(self, executions: Iterable[_Execution]) -> None:
        for execution in executions:
            execution.fiber.interruption = execution.fiber.interruption or _Restart
        if not self.changed_mode:
            self.changed_mode = AFTER_MODEL_CHANGE
            logger.warning(
                "The script changed its model while requests were overlapping. Those are run again from their first "
                "hook, and from now on this worker runs one request at a time. Leave out --batch-hooks and BATCH_HOOKS"
            )

    def _report_stall(self, thread_id: int) -> None:
        if self._busy > 1 and not self._has_warned_of_stall:
            self._has_warned_of_stall = True
            stack = "".join(traceback.format_stack(sys._current_frames()[thread_id], limit=5)).rstrip()
            logger.warning(
                "A hook has run for %g s while others wait at their model call. If it needs something that one of "
                "them holds, it will never end: then leave out --batch-hooks and BATCH_HOOKS. It is at:\n%s",
                self._settings.stall_seconds,
                stack,
            )

    # These are called in a fiber.

    def wait_for(self, engine: WatchedEngine, rows: Sequence[Arrays]) -> list[Arrays] | None:
        """The rows' outputs from a shared batch, or None if the caller must run them itself."""
        raise_if_interrupted()
        if not self._may_suspend():
            return None
        passes = count_sub_batches(len(rows), sum(map(engine.tokens_in, rows)), engine, self._settings.batch_tokens)
        self._current.state.passes += max(passes, 1)
        execution, call = self._current, _ModelCall(engine, rows, passes)
        if self._loop.awaited_by:
            self._pooled[execution] = call
            try:
                execution.fiber.suspend(Future(lambda: execution not in self._pooled, (self._run_pooled,)))
            finally:
                self._pooled.pop(execution, None)
        else:
            execution.fiber.suspend(call)
        return [call.outputs[index] for index in range(len(rows))] if len(call.outputs) == len(rows) else None

    def model_has_changed(self) -> None:
        if self._current.has_suspended:  # so the change may be another request's
            self._restart_alone([self._current])
        raise_if_interrupted()

    def _may_suspend(self) -> bool:
        return self._current.may_suspend and self._may_give_way()

    def _may_give_way(self) -> bool:
        """A request that suspended while it held one of the script's locks would block the next for ever."""
        return not self.changed_mode and not any(map(_is_held, self._locks))

    def _pausable(self, find: Callable[[], _Execution | None], coro: Any) -> Any:
        """All this runs in the event loop's thread. A task may outlive its request, and must not keep that alive."""
        from sagemaker_hf_inference.handler.pausing import Pausable  # which only an async script needs

        def may_pause() -> bool:
            return bool((execution := find()) and execution.may_suspend) and self._may_give_way()

        def model_has_changed() -> None:
            if (execution := find()) and execution.is_in_hooks and execution.has_suspended:
                self._restart_alone([execution])
                raise _Restart

        return Pausable(coro, self._loop.turn, may_pause, model_has_changed)

    def _main(self, work: Callable[[], Any]) -> None:
        execution = self._current
        this_thread.sharer = self
        wrap_task.set(partial(self._pausable, weakref.ref(execution)))
        try:
            try:
                result = work()
            except _Restart:
                execution.fiber.interruption, execution.may_suspend, execution.has_suspended = None, False, False
                result = work()
        finally:
            this_thread.sharer, execution.is_in_hooks = None, False
        execution.result = result
        if isinstance(result, Stream):  # whose pieces are made in this thread too
            try:
                execution.fiber.suspend(result)
                for piece in result.pieces:
                    execution.fiber.suspend(piece)
            finally:  # the script's own clean-up runs to its end
                execution.fiber.interruption, execution.may_suspend = None, False
                result.pieces.close()


def _next_batch(waiting: _Waiting) -> dict[_Execution, _ModelCall]:
    """The model calls that go next: all the small ones, or else the smallest."""
    calls = [(one, call) for one, call in waiting.items() if isinstance(call, _ModelCall)]
    small = [(one, call) for one, call in calls if call.passes <= _MAX_SMALL_CALL]
    return dict(small or sorted(calls, key=lambda pair: pair[1].passes)[:1])


def _is_held(lock: Any) -> bool:
    if isinstance(lock, threading.Semaphore):
        return lock._value == 0
    return lock.locked() if hasattr(lock, "locked") else lock._is_owned()
