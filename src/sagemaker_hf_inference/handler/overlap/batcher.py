"""Start requests' hooks in threads, and run the model calls that they wait at as batches."""

import logging
import sys
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from sagemaker_hf_inference.core.coroutines import Coro, Fiber, Future, ThreadSettings, any_of
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.base import first_line
from sagemaker_hf_inference.engines.batching import sub_batches
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.exchange import Exchange, Stream
from sagemaker_hf_inference.handler.overlap.locks import ScriptLocks
from sagemaker_hf_inference.handler.overlap.run import Run
from sagemaker_hf_inference.patches.engines.guarded import GuardedEngine

logger = logging.getLogger(__name__)

Work = tuple[Exchange, Callable[[], Any]]
# Gives each piece of work that has ended with its result, None where it may be paused, and a `Future` where it must be.
Overlapping = Generator[tuple[Exchange, Any] | Future | None, None, None]

_MAX_SMALL_CALL = 2  # sub-batches; a larger call waits until no small one does
_BATCHES_OF_THREADS = 4  # past so many threads, each job has only one


class CallBatcher:
    def __init__(self, settings: Settings, context: Context, model: Any, namespaces: list[dict[str, Any]]) -> None:
        """`namespaces` are the globals of the script's modules. Make this in the thread that loaded it."""
        self.settings, self.context, self.namespaces = settings, context, namespaces
        self.thread_settings = ThreadSettings()
        self.around_wait: Callable[[], AbstractContextManager[object]] = nullcontext  # for `check` to look on
        self._locks = ScriptLocks([model, *namespaces])
        self._idle: list[Fiber] = []
        self._busy = 0
        self.is_sharing = True
        self._has_warned_of_slowness = False

    def overlap(self, work: Iterable[Work]) -> Overlapping:
        """Do all the work, a batch of it at a time."""
        pending = iter(work)
        waiting: list[Run] = []
        try:
            while True:
                yield from self._start(pending, waiting)
                if not waiting:
                    return
                if ready := _next_batch(waiting):
                    yield from self._run_calls(ready)
                elif not (ready := list(filter(_may_go_on, waiting))):
                    yield any_of([Future(partial(_may_go_on, run), run.wait.drivers) for run in waiting if run.wait])
                for run in ready:
                    waiting.remove(run)
                    yield from self._advance(run, waiting)
        finally:
            for run in waiting:
                run.abandon()

    def may_wait(self) -> bool:
        return self.is_sharing and not self._locks.any_is_held()

    def restart_alone(self, run: Run) -> None:
        """Have a run start again without giving way, as it cannot be told which model it meant to call."""
        run.is_interrupted = True
        if self.is_sharing:
            self.is_sharing = False
            logger.warning(
                "The script changed its model while requests were overlapping. Those are run again from their first "
                "hook, and from now on this worker runs one request at a time. Leave out --batch-hooks and BATCH_HOOKS"
            )

    def resume(self, run: Run) -> None:
        """Let a run go on until it waits or ends."""
        try:
            run.thread.resume(self.settings.stall_seconds, lambda: self._report_slow(run))
        finally:
            if not run.thread.is_busy:
                self._busy -= 1
                self._idle.append(run.thread)

    def _start(self, pending: Iterator[Work], waiting: list[Run]) -> Overlapping:
        """Start runs until a batch of them is waiting."""
        size = self.settings.batch_size
        while not waiting or (len(waiting) < size and self._busy < _BATCHES_OF_THREADS * size):
            if (work := next(pending, None)) is None:
                return
            if not work[0].is_dropped:
                self._busy += 1
                yield from self._advance(Run(self, self._idle.pop() if self._idle else Fiber(), *work), waiting)

    def _advance(self, run: Run, waiting: list[Run]) -> Overlapping:
        """Resume a run; then add it to `waiting`, or give its result."""
        if run.exchange.is_dropped:
            run.abandon()
            return
        self.resume(run)
        if run.call or run.wait:
            waiting.append(run)
        elif isinstance(run.result, Stream):
            next(pieces := run.relay())
            yield run.exchange, Stream(run.result.head, pieces)
        else:
            yield run.exchange, run.result
        yield None

    def _run_calls(self, runs: list[Run]) -> Coro[None]:
        by_engine: dict[GuardedEngine, list[Run]] = {}
        for run in runs:
            assert run.call
            by_engine.setdefault(run.call.engine, []).append(run)
        for engine, callers in by_engine.items():
            yield from self._run_on(engine, callers)

    def _run_on(self, engine: GuardedEngine, runs: list[Run]) -> Coro[None]:
        """Run the rows of these runs' calls by length, in sub-batches, and leave the outputs with each call."""
        entries = [(run, run.call, index) for run in runs if run.call for index in range(len(run.call.rows))]
        entries.sort(key=lambda entry: engine.tokens_in(entry[1].rows[entry[2]]))
        for part in sub_batches([call.rows[index] for _, call, index in entries], engine, self.settings.batch_tokens):
            if not engine.is_current():
                for run in runs:
                    self.restart_alone(run)
                return
            wanted = [(call, index) for run, call, index in entries[part] if not run.exchange.is_dropped]
            rows = [call.rows[index] for call, index in wanted]
            try:
                results = engine.run_unchecked(engine.inner.run_rows, rows) if rows else []
            except Exception as error:  # each caller then runs its own rows, and has only its own failure
                logger.debug("A shared batch failed: %s", first_line(error))
            else:
                for (call, index), outputs in zip(wanted, results, strict=True):
                    call.outputs[index] = outputs
            yield None

    def _report_slow(self, run: Run) -> None:
        if self._busy > 1 and not self._has_warned_of_slowness:
            self._has_warned_of_slowness = True
            stack = "".join(traceback.format_stack(sys._current_frames()[run.thread.ident], limit=5)).rstrip()
            logger.warning(
                "A hook has run for %g s while others wait at their model call. If it needs something that one of "
                "them holds, it will never end: then leave out --batch-hooks and BATCH_HOOKS. It is at:\n%s",
                self.settings.stall_seconds,
                stack,
            )


def _next_batch(waiting: list[Run]) -> list[Run]:
    """The runs whose calls go next: all the small ones, or else the smallest."""
    passes = {run: run.call.passes for run in waiting if run.call}
    small = [run for run in passes if passes[run] <= _MAX_SMALL_CALL]
    return small or sorted(passes, key=passes.__getitem__)[:1]


def _may_go_on(run: Run) -> bool:
    """Whether a run that waits for a generator has what it needs, or is no longer wanted."""
    return run.exchange.is_dropped or bool(run.wait and run.wait.done())
