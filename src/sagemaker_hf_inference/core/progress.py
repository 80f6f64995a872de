"""Show that slow work goes on: in the log, or as a bar on standard error, which leaves the output to the result."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

logger = logging.getLogger(__name__)  # has a level of its own, so that even a quiet command says what it waits for

_FIRST_SECONDS, _MAX_SECONDS = 2, 30  # between lines, doubling


@contextmanager
def announced(work: str, status: Callable[[], str] = str) -> Iterator[None]:
    """Log that `work` begins, and now and then that it goes on, with its `status` if it has one."""
    is_done, started = threading.Event(), time.monotonic()

    def remind() -> None:
        gap = 2 * _FIRST_SECONDS
        while not is_done.wait(gap):
            logger.info("%s (%s)", work, "; ".join(filter(None, [f"{time.monotonic() - started:.0f} s", status()])))
            gap = min(2 * gap, _MAX_SECONDS)

    logger.info("%s", work)
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


@contextmanager
def progress_bar(title: str, total: int, *, done: int = 0, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and else lines. Gives the function that moves it on."""
    if not sys.stderr.isatty():
        yield _Lines(title, total, done, unit).advance
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        yield partial(progress.advance, progress.add_task(title, total=total, completed=done))


class _Lines:
    def __init__(self, title: str, total: int, done: int, unit: str) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = self._done_before = done
        self._started = self._shown = time.monotonic()
        self._gap = _FIRST_SECONDS

    def advance(self, amount: int) -> None:
        self._done, now = self._done + amount, time.monotonic()
        left = self._total - self._done
        if not amount or (left > 0 and now - self._shown < self._gap):
            return
        self._shown, self._gap = now, min(2 * self._gap, _MAX_SECONDS)
        seconds = round(left * (now - self._started) / max(self._done - self._done_before, 1))
        rest = f", about {timedelta(seconds=seconds)} left" if left > 0 else ""
        share = f"{self._done:,} of {self._total:,} {self._unit} ({100 * self._done // max(self._total, 1)}%)"
        print(f"{self._title}: {share}{rest}", file=sys.stderr, flush=True)
