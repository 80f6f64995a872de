"""Cooperative multitasking in a worker's one thread: generator-based coroutines, their futures, and fibers.

A coroutine yields None wherever other requests may run, and a `Future` where it has to wait. Code that cannot yield,
such as a pipeline or a script's hook, runs in a `Fiber`.
"""

import contextvars
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar


@dataclass(frozen=True)
class Future:
    """Something to wait for. A text generator makes progress only when one who waits calls the future's drivers."""

    done: Callable[[], bool]
    drivers: tuple[Callable[[], None], ...] = ()  # each takes one step, for all who wait on it


class DeviceFuture(Future):
    """Work that a GPU does by itself. A coroutine that is resumed before it is done blocks until it is."""


READY = Future(lambda: True)

Result = TypeVar("Result")
Coro = Generator[Future | None, None, Result]  # closing it cancels the work


class Interrupted(BaseException):
    """Unwinds a fiber whose work is no longer wanted, or must start again. Scripts catch only `Exception`."""


class _ThreadState(threading.local):
    suspend: Callable[[Future], bool] | None = None


_this_thread = _ThreadState()


@contextmanager
def suspending_with(suspend: Callable[[Future], bool]) -> Iterator[None]:
    """Have `block_on` in this thread call `suspend`, which lets others run, or returns False if it cannot just now."""
    _this_thread.suspend = suspend
    try:
        yield
    finally:
        _this_thread.suspend = None


def can_suspend() -> bool:
    return _this_thread.suspend is not None


def block_on(future: Future) -> None:
    """Return once a future is done. In a fiber, other requests run meanwhile. Any other thread drives it itself."""
    while True:
        if not (_this_thread.suspend and _this_thread.suspend(future)):
            drive([future])
        if future.done():
            return


def drive(futures: Iterable[Future]) -> None:
    """Take one step for all these futures, of which many have the same driver."""
    for driver in dict.fromkeys(driver for future in futures if not future.done() for driver in future.drivers):
        driver()


def any_of(futures: Sequence[Future]) -> Future:
    drivers = dict.fromkeys(driver for future in futures for driver in future.drivers)
    return Future(lambda: any(future.done() for future in futures), tuple(drivers))


def run_until_complete(coro: Coro[Result]) -> Result:
    try:
        while True:
            if (future := next(coro)) and not isinstance(future, DeviceFuture):
                block_on(future)
    except StopIteration as end:
        return end.value
    finally:
        coro.close()


def gather(coros: Iterable[Coro[Result]], has_room: Callable[[], bool]) -> Coro[list[Result]]:
    """Run coroutines concurrently while `has_room`, and at least one at a time. The first failure cancels the rest."""
    pending = enumerate(coros)
    results: dict[int, Result] = {}
    running: dict[int, tuple[Coro[Result], Future]] = {}

    def advance(index: int, coro: Coro[Result]) -> None:
        try:
            running[index] = coro, next(coro) or READY
        except StopIteration as end:
            running.pop(index, None)
            results[index] = end.value

    try:
        while True:
            for index, (coro, future) in list(running.items()):
                if future.done():
                    advance(index, coro)
            if (not running or has_room()) and (following := next(pending, None)):
                advance(*following)
                yield None
            elif running:
                yield any_of([future for _, future in running.values()])
            else:
                return [results[index] for index in range(len(results))]
    finally:
        for coro, _ in running.values():
            coro.close()


class Fiber:
    """A thread that runs only while its caller waits in `resume`, until its work ends or calls `suspend`."""

    def __init__(self) -> None:
        self._may_run, self._has_stopped = threading.Lock(), threading.Lock()
        self._may_run.acquire()
        self._has_stopped.acquire()
        self._work: Callable[[], object] | None = None
        self._error: BaseException | None = None
        thread = threading.Thread(target=self._serve, name="fiber", daemon=True)
        thread.start()
        self.ident = thread.ident or 0

    @property
    def is_busy(self) -> bool:
        return self._work is not None

    def assign(self, work: Callable[[], object]) -> None:
        self._work = work

    def resume(self, slow_seconds: float = -1, on_slow: Callable[[], None] = lambda: None) -> None:
        """Run until the work suspends or ends, and raise what it raised. Past `slow_seconds`, call `on_slow`."""
        self._may_run.release()
        if not self._has_stopped.acquire(timeout=slow_seconds):
            on_slow()
            self._has_stopped.acquire()
        if (error := self._error) is not None:
            self._error = None
            raise error

    def suspend(self) -> None:
        self._has_stopped.release()
        self._may_run.acquire()

    def close(self) -> None:
        """End the thread, which must not be busy."""
        self._may_run.release()

    def _serve(self) -> None:
        self._may_run.acquire()
        while self._work:
            try:
                self._work()
            except BaseException as error:
                self._error = error
            self._work = None
            self.suspend()


class ThreadSettings:
    """What a script has set for the thread that loaded it, such as `torch.set_grad_enabled(False)`."""

    def __init__(self) -> None:
        self._variables = contextvars.copy_context()
        self._modes: list[Callable[[], Any]] = []
        if not (torch := sys.modules.get("torch")):
            return
        if torch.is_inference_mode_enabled():
            self._modes.append(torch.inference_mode)
        self._modes.append(partial(torch.set_grad_enabled, torch.is_grad_enabled()))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            self._modes.append(partial(torch.autocast, kind, torch.get_autocast_dtype(kind)))
        if torch.cuda.is_initialized():
            self._modes.append(partial(torch.cuda.device, torch.cuda.current_device()))
        if torch.get_default_device().type != "cpu":
            self._modes.append(partial(torch.device, torch.get_default_device()))

    def run(self, work: Callable[[], object]) -> None:
        """Do `work` with these settings, and keep what it changes of them from later requests."""
        with ExitStack() as stack:
            for mode in self._modes:
                stack.enter_context(mode())
            self._variables.copy().run(work)


def to_thread(work: Callable[[], Result]) -> Coro[Result]:
    """Make a coroutine of a plain call, such as a pipeline's. It runs in a fiber, and yields at each `block_on`."""
    fiber = Fiber()
    results: list[Result] = []
    waiting_for = READY
    is_closed = False

    def suspend(future: Future) -> bool:
        nonlocal waiting_for
        if not is_closed:
            waiting_for = future
            fiber.suspend()
        if is_closed:
            raise Interrupted
        return True

    def main() -> None:
        with suspending_with(suspend):
            results.append(work())

    fiber.assign(partial(ThreadSettings().run, main))
    try:
        while not results:
            if waiting_for.done():
                fiber.resume()
            if fiber.is_busy:
                yield waiting_for
        return results.pop()
    finally:
        is_closed = True
        if fiber.is_busy and not sys.is_finalizing():  # by when the fiber can no longer run
            with suppress(Interrupted, Exception):
                fiber.resume()
        fiber.close()
