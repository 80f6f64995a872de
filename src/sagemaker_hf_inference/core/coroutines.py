"""Cooperative multitasking in a worker's one thread: generator-based coroutines, their futures, and fibers.

A coroutine yields None wherever other requests may run, and a `Future` where it has to wait. Code that cannot yield,
such as a pipeline or a script's hook, runs in a `Fiber`.
"""

import asyncio
import contextvars
import sys
import threading
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar


@dataclass(frozen=True)
class Future:
    """Something to wait for. A text generator makes progress only when one who waits calls the future's drivers."""

    done: Callable[[], bool]
    drivers: tuple[Callable[[], None], ...] = ()  # each takes one step, for all who wait on it
    is_external: bool = False  # another thread completes it and then wakes the worker, which may sleep until then


class DeviceFuture(Future):
    """Work that a GPU does by itself. A coroutine that is resumed before it is done blocks until it is."""


READY = Future(lambda: True)

Result = TypeVar("Result")
Coro = Generator[Future | None, None, Result]  # closing it cancels the work


class Interrupted(BaseException):
    """Unwinds a fiber whose work is no longer wanted, or must start again. Scripts catch only `Exception`."""


class Suspendable(Protocol):
    """What code that cannot yield runs in: a `Fiber`, or an async hook's task."""

    interruption: type[Interrupted] | None

    @property
    def may_suspend(self) -> Callable[[], bool]: ...

    def suspend(self, value: object) -> None: ...


class _ThreadState(threading.local):
    fiber: Suspendable | None = None


_this_thread = _ThreadState()

# In an async hook: has the worker run a coroutine as part of the hook's request. It gives None once the hook has ended.
hand_over: contextvars.ContextVar[Callable[[Generator[Any, None, Any]], Awaitable[Any]] | None]
hand_over = contextvars.ContextVar("hand_over", default=None)


def set_fiber(fiber: Suspendable | None) -> None:
    _this_thread.fiber = fiber


def can_suspend() -> bool:
    return _this_thread.fiber is not None


def raise_if_interrupted() -> None:
    """Go on unwinding this thread's fiber, even if a script has caught the first `Interrupted`."""
    if (fiber := _this_thread.fiber) and fiber.interruption:
        raise fiber.interruption


def block_on(future: Future) -> None:
    """Return once a future is done. In a fiber, other requests run meanwhile. Any other thread drives it itself."""
    while True:
        raise_if_interrupted()
        if (fiber := _this_thread.fiber) and (future.is_external or fiber.may_suspend()):
            fiber.suspend(future)
        else:
            drive([future])
        if future.done():
            return


async def wait_on(future: Future) -> None:
    """`block_on`, for an async hook. The worker drives the future, with those of all other requests."""
    if to_worker := hand_over.get():
        await to_worker(until_done(future))
    if not future.done():
        await asyncio.to_thread(block_on, future)


def until_done(future: Future) -> Coro[None]:
    while not future.done():
        yield future


def drive(futures: Iterable[Future]) -> None:
    """Take one step for all these futures, of which many have the same driver."""
    for driver in dict.fromkeys(driver for future in futures if not future.done() for driver in future.drivers):
        driver()


def any_of(futures: Sequence[Future]) -> Future:
    drivers = dict.fromkeys(driver for future in futures for driver in future.drivers)
    is_external = all(future.is_external for future in futures)
    return Future(lambda: any(future.done() for future in futures), tuple(drivers), is_external)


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
                    yield None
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
    """A thread that runs only while its owner waits for it, so that blocking code can act as a generator."""

    def __init__(self, stall_seconds: float = -1, on_stall: Callable[[int], None] = lambda ident: None) -> None:
        """`on_stall` is called with the thread's id when it has run for `stall_seconds` without suspending."""
        self.interruption: type[Interrupted] | None = None  # raised in the fiber for as long as it is set
        self.may_suspend: Callable[[], bool] = lambda: True  # asked by `block_on`
        self._stall_seconds, self._on_stall = stall_seconds, on_stall
        self._may_run, self._has_stopped = threading.Lock(), threading.Lock()
        self._may_run.acquire()
        self._has_stopped.acquire()
        self._work: Callable[[], Any] | None = None  # until it has ended
        self._value: Any = None  # what the work has suspended with or returned
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="fiber", daemon=True)
        self._thread.start()

    def run(self, work: Callable[[], Result]) -> Generator[Any, None, Result]:
        """Do `work`, and yield each value that it passes to `suspend`. Closing the generator interrupts it."""
        self._work, self.interruption = work, None
        try:
            value = self._resume()
            while self._work is not None:
                yield value
                while isinstance(value, Future) and not value.done():
                    yield value
                value = self._resume()
            return value
        finally:
            if self._work is not None and not sys.is_finalizing():  # by when the thread can no longer run
                self.interruption = Interrupted
                with suppress(Interrupted, Exception):
                    self._resume()

    def suspend(self, value: object) -> None:
        """In the fiber: have `run` yield `value`, and return when it is resumed."""
        raise_if_interrupted()
        self._value = value
        self._switch_back()
        raise_if_interrupted()

    def close(self) -> None:
        """End the thread, which must have no work."""
        self._may_run.release()

    def _resume(self) -> Any:
        self._may_run.release()
        if not self._has_stopped.acquire(timeout=self._stall_seconds):
            self._on_stall(self._thread.ident or 0)
            self._has_stopped.acquire()
        value, self._value = self._value, None
        if (error := self._error) is not None:
            self._error = None
            raise error
        return value

    def _serve(self) -> None:
        set_fiber(self)
        self._may_run.acquire()
        while self._work:
            try:
                self._value = self._work()
            except BaseException as error:
                self._error = error
            self._work = None
            self._switch_back()

    def _switch_back(self) -> None:
        self._has_stopped.release()
        self._may_run.acquire()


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

    def run(self, work: Callable[[], Result]) -> Result:
        """Do `work` with these settings, and keep what it changes of them from later requests."""
        with ExitStack() as stack:
            self.enter(stack)
            return self._variables.copy().run(work)

    def enter(self, stack: ExitStack) -> None:
        """Give this thread torch's settings until `stack` is closed."""
        for mode in self._modes:
            stack.enter_context(mode())


def to_thread(work: Callable[[], Result]) -> Coro[Result]:
    """Make a coroutine of a plain call, such as a pipeline's. It runs in a fiber, and yields at each `block_on`."""
    with closing(Fiber()) as fiber:
        return (yield from fiber.run(partial(ThreadSettings().run, work)))
