"""Report a worker that is slow, and end one that hangs."""

import faulthandler
import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

_SLOW_LOAD_SECONDS = 60


@contextmanager
def reporting_slow_load(timeout: float) -> Iterator[None]:
    """Log where a load is after a minute, or a request's `timeout` if that is less, and at doubling intervals."""
    loader, is_done, started = threading.get_ident(), threading.Event(), time.monotonic()

    def report() -> None:
        interval = min(timeout, _SLOW_LOAD_SECONDS)
        while not is_done.wait(interval):
            stack = "".join(traceback.format_stack(sys._current_frames()[loader])).rstrip()
            logger.warning("The model is still loading after %.0f s, at:\n%s", time.monotonic() - started, stack)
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
