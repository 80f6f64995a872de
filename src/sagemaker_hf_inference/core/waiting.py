"""Work that can be paused, and what it is waiting for.

Only a device works by itself. A generator takes a step when someone who waits for it calls one of the wait's drivers.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar


@dataclass(frozen=True)
class Wait:
    is_over: Callable[[], bool]
    drivers: tuple[Callable[[], None], ...] = ()  # each brings the end nearer, for all who wait on it


class InFlight(Wait):
    """For work that a device does by itself. Whoever goes on before it is over then blocks until it is."""


PAUSE = Wait(lambda: True)

Result = TypeVar("Result")
# Work that yields wherever it may be paused for other requests, or dropped, and returns its result.
Pausable = Generator[Wait | None, None, Result]


class _Thread(threading.local):
    give_way: Callable[[Wait], bool] | None = None


_this_thread = _Thread()


@contextmanager
def giving_way(give_way: Callable[[Wait], bool]) -> Iterator[None]:
    """Have this thread's waits call `give_way`, which lets others run, or says that it cannot just now."""
    _this_thread.give_way = give_way
    try:
        yield
    finally:
        _this_thread.give_way = None


def can_give_way() -> bool:
    return _this_thread.give_way is not None


def block(wait: Wait) -> None:
    """Return once a wait is over. Meanwhile other requests run if this thread can give way, and else it drives."""
    while True:
        if not (_this_thread.give_way and _this_thread.give_way(wait)):
            drive([wait])
        if wait.is_over():
            return


def drive(waits: Iterable[Wait]) -> None:
    """Take one step for all these waits, of which many have the same driver."""
    for driver in dict.fromkeys(driver for wait in waits if not wait.is_over() for driver in wait.drivers):
        driver()


def any_of(waits: Sequence[Wait]) -> Wait:
    drivers = dict.fromkeys(driver for wait in waits for driver in wait.drivers)
    return Wait(lambda: any(wait.is_over() for wait in waits), tuple(drivers))


def without_pause(work: Pausable[Result]) -> Result:
    """Do pausable work to its end, blocking wherever it waits."""
    try:
        while True:
            if (wait := next(work)) and not isinstance(wait, InFlight):
                block(wait)
    except StopIteration as end:
        return end.value
    finally:
        work.close()


def together(works: Iterable[Pausable[Result]], has_room: Callable[[], bool]) -> Pausable[list[Result]]:
    """Do all the works, side by side while `has_room`, and at least one at a time. The first failure ends them all."""
    pending = enumerate(works)
    results: dict[int, Result] = {}
    running: dict[int, tuple[Pausable[Result], Wait]] = {}

    def advance(index: int, work: Pausable[Result]) -> None:
        try:
            running[index] = work, next(work) or PAUSE
        except StopIteration as end:
            running.pop(index, None)
            results[index] = end.value

    try:
        while True:
            for index, (work, wait) in list(running.items()):
                if wait.is_over():
                    advance(index, work)
            if (not running or has_room()) and (following := next(pending, None)):
                advance(*following)
                yield None
            elif running:
                yield any_of([wait for _, wait in running.values()])
            else:
                return [results[index] for index in range(len(results))]
    finally:
        for work, _ in running.values():
            work.close()
