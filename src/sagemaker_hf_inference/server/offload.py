"""Parse and write large bodies in a helper process. A thread would not do, as the parsers hold the GIL."""

import asyncio
import functools
import gc
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import anyio.to_process

from sagemaker_hf_inference.core.errors import InferenceError

Result = TypeVar("Result")

_MAX_INLINE_BYTES = 2**17  # bytes, which take the event loop a few milliseconds
_MAX_HELPERS = 4


async def offload(size: int, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a module's `function`, which works on `size` bytes, where it cannot hold up other requests.

    Its arguments and result are pickled here, so they should be bytes rather than many small objects.
    """
    if size < _MAX_INLINE_BYTES:
        return function(*arguments)
    try:
        return await anyio.to_process.run_sync(_in_helper, function, arguments, cancellable=True, limiter=_helpers())
    except (MemoryError, anyio.BrokenWorkerProcess):
        raise InferenceError("Reading this body or its answer ran out of memory. Send less at a time.", 507) from None


@functools.cache
def _helpers() -> anyio.CapacityLimiter:
    return anyio.CapacityLimiter(_MAX_HELPERS)


def _in_helper(function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # sent to our whole group, they would end it too
        signal.signal(number, signal.SIG_IGN)
    gc.disable()  # a parser makes millions of objects and no cycles, and collecting among them triples its time
    try:
        return function(*arguments)
    except (InferenceError, MemoryError):
        raise
    except Exception:  # pickling would lose the traceback
        raise RuntimeError(f"A helper process failed:\n{traceback.format_exc()}") from None
    finally:
        gc.enable()


async def in_thread(work: Callable[[], Result]) -> Result:
    """Run blocking work in a thread that does not hold up an exit, as a long download in an executor would."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
