"""`--batch-hooks` for an async hook: a plain call of the model acts as an await, while the worker batches it.

Each step of a task runs in a greenlet, which can be left in the middle of that call. A fiber would not do, as a task's
code must stay in the loop's thread.
"""

from collections.abc import Callable, Coroutine, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]

from sagemaker_hf_inference.core.coroutines import Future, Interrupted, hand_over, set_fiber, wait_on
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.substitutes import WatchedEngine, this_thread


class Pausable:
    """A task's coroutine. While that runs, this is the thread's fiber and its `Sharer`, in the request's place."""

    def __init__(
        self,
        coro: Coroutine[Any, Any, Any],
        turn: AbstractContextManager[Any],
        may_pause: Callable[[], bool],
        model_has_changed: Callable[[], None],
    ) -> None:
        """It holds `turn` while it runs."""
        self._coro, self._turn, self._may_pause, self._step = coro, turn, may_pause, greenlet()
        self.model_has_changed = model_has_changed
        self.interruption: type[Interrupted] | None = None  # a task is cancelled instead

    def send(self, value: Any) -> Any:
        return self._resume(self._step.switch if self._step else self._new_step(self._coro.send), value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._step.throw if self._step else self._new_step(self._coro.throw), *error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coro, name)

    def may_suspend(self) -> bool:
        return getcurrent() is self._step and self._may_pause()  # a library may have greenlets of its own

    def suspend(self, value: object) -> None:
        assert isinstance(value, Future)
        self._await(wait_on(value))

    def wait_for(self, engine: WatchedEngine, rows: Sequence[Arrays]) -> list[Arrays] | None:
        """Have the request's fiber make the call, as it would have for a plain hook."""

        def call() -> Generator[None, None, list[Arrays] | None]:
            yield from ()
            return this_thread.sharer.wait_for(engine, rows) if this_thread.sharer else None

        to_worker = hand_over.get()
        return self._await(to_worker(call())) if to_worker and self.may_suspend() else None

    def _new_step(self, resume: Callable[..., Any]) -> Callable[..., Any]:
        self._step = greenlet(resume)
        self._step.gr_context = getcurrent().gr_context
        return self._step.switch

    def _resume(self, switch: Callable[..., Any], *arguments: Any) -> Any:
        this_thread.sharer = self
        set_fiber(self)
        try:
            with self._turn:
                return switch(*arguments)
        finally:
            this_thread.sharer = None
            set_fiber(None)

    def _await(self, coro: Any) -> Any:
        """Await from plain code, by giving the task each of the coroutine's futures."""
        assert self._step.parent
        try:
            future = coro.send(None)
            while True:
                try:
                    self._step.parent.switch(future)
                except BaseException as error:
                    future = coro.throw(error)
                else:
                    future = coro.send(None)
        except StopIteration as end:
            return end.value
