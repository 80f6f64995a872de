"""Report a worker that is slow, and end one that hangs."""

import faulthandler
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

_SLOW_LOAD_SECONDS = 60


@contextmanager
def reporting_slow_load(timeout: float) -> Iterator[None]:
    """Say that a load goes on after a minute, or a request's `timeout` if that is less, and at doubling intervals.

    A slow load is usually healthy, so this is one line. `deadline` prints the stack of one that never ends.
    """
    is_done, started = threading.Event(), time.monotonic()

    def report() -> None:
        interval = min(timeout, _SLOW_LOAD_SECONDS)
        while not is_done.wait(interval):
            logger.info("The model is still loading after %.0f s", time.monotonic() - started)
            interval *= 2

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


def gpu_is_broken() -> bool:
    """Whether every CUDA call now fails, as after an illegal access or a failed assertion on the device."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Past `seconds`, print where each thread is and exit. It needs no GIL, so it also ends a hang in C."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
