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
    started = time.monotonic()

    def remind() -> None:
        logger.info("%s (%s)", work, "; ".join(filter(None, [f"{time.monotonic() - started:.0f} s", status()])))

    logger.info("%s", work)
    with _now_and_then(remind, 2 * _FIRST_SECONDS):
        yield


@contextmanager
def progress_bar(
    title: str, total: int, *, done: int = 0, unit: str = "bytes", count: Callable[[], int] | None = None
) -> Iterator[Callable[[float], None]]:
    """Show a bar on a terminal, and else lines. Gives the function that moves it on.

    `count` gives the units that are done, if their total is not known and the bar measures something else.
    """
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import BarColumn, Progress, ProgressColumn, Task

    def written(amount: float, name: str = f" {unit}", digits: int = 0) -> str:
        return decimal(int(amount)) if unit == "bytes" else f"{amount:,.{digits}f}{name}"

    def text() -> str:
        seconds, share = time.monotonic() - started, task.completed / (total or 1)
        amount = written(count()) if count else f"{written(task.completed, '')} of {written(total)}"
        if (moved := task.completed - done) <= 0:
            return f"{amount} ({int(100 * share)}%)"
        rate, left = (count() if count else moved) / seconds, round((total - task.completed) * seconds / moved)
        rest = f", about {timedelta(seconds=left)} left" if left > 0 else ""
        return f"{amount} ({int(100 * share + 1e-6)}%), {written(rate, digits=int(rate < 10))}/s{rest}"

    class Figures(ProgressColumn):
        def render(self, task: Task) -> str:
            return text()

    bar = Progress("{task.description}", BarColumn(20), Figures(), console=Console(stderr=True), redirect_stdout=False)
    advance, task = partial(bar.advance, bar.add_task(title, total=total, completed=done)), bar.tasks[0]
    started = time.monotonic()

    def print_line() -> None:
        print(f"{title}: {text()}", file=sys.stderr)

    with bar if sys.stderr.isatty() else _now_and_then(print_line, _FIRST_SECONDS):
        yield advance
    if task.completed > done and not sys.stderr.isatty():
        print_line()


@contextmanager
def _now_and_then(say: Callable[[], None], gap: float) -> Iterator[None]:
    def repeat(gap: float) -> None:
        while not is_done.wait(gap):
            say()
            gap = min(2 * gap, _MAX_SECONDS)

    is_done = threading.Event()
    threading.Thread(target=repeat, args=[gap], daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
