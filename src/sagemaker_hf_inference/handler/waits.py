"""How much of its timeout a request has used in async hooks. As in the worker, the time of others is not its own.

All tasks share one loop, which runs one of them at a time. So a request is charged for its own tasks' turns, and for
its waits by a clock that stands still during any turn.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass
class Wait:
    """A time for which the worker could do nothing but wait for a task, by `LoopClock.idle_time`."""

    since: float
    until: float | None = None


class Waits:
    """Those of one request."""

    def __init__(self) -> None:
        self.uncounted: list[Wait] = []  # oldest first
        self.turn_seconds = 0.0
        self._waited = self._counted_until = 0.0

    def seconds(self, clock: "LoopClock") -> float:
        """Its time so far. Lines that wait at the same time count once."""
        now = clock.idle_time()
        for wait in self.uncounted:
            until = now if wait.until is None else min(wait.until, now)
            self._waited += max(0, until - max(wait.since, self._counted_until))
            self._counted_until = max(self._counted_until, until)
        self.uncounted = [wait for wait in self.uncounted if wait.until is None]
        return self._waited + self.turn_seconds + clock.seconds_in_turn_of(self)

    def forget(self) -> None:
        self._waited, self.turn_seconds, self.uncounted = 0, 0, []


class LoopClock:
    """The loop's thread tells it of each turn, and the worker's reads it."""

    def __init__(self) -> None:
        self.now: Callable[[], float] = time.monotonic
        # The seconds of past turns, and the start and requests of the present one. As one tuple, they change at once.
        self._turns: tuple[float, float | None, Sequence[Waits]] = 0, None, ()

    def start_turn(self, whose: Sequence[Waits]) -> None:
        self._turns = self._turns[0], self.now(), whose

    def end_turn(self) -> None:
        past, since, whose = self._turns
        seconds = 0 if since is None else self.now() - since
        self._turns = past + seconds, None, ()
        for waits in whose:
            waits.turn_seconds += seconds

    def idle_time(self) -> float:
        past, since, _ = self._turns
        return (self.now() if since is None else since) - past

    def seconds_in_turn_of(self, waits: Waits) -> float:
        _, since, whose = self._turns
        return self.now() - since if since is not None and waits in whose else 0
