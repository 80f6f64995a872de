"""Threads that take turns with the worker's own: only one of them runs at any moment."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from sagemaker_hf_inference.core.waiting import PAUSE, Pausable, Result, Wait, giving_way


class Interrupted(BaseException):
    """Unwinds work that is no longer wanted, or must start again. Scripts catch only `Exception`."""


class TurnThread:
    """Runs one piece of work at a time, which hands control back when it ends or calls `give_way`."""

    def __init__(self) -> None:
        self._may_run, self._has_stopped = threading.Lock(), threading.Lock()
        self._may_run.acquire()
        self._has_stopped.acquire()
        self._work: Callable[[], object] | None = None
        self._error: BaseException | None = None
        thread = threading.Thread(target=self._serve, name="turns", daemon=True)
        thread.start()
        self.ident = thread.ident or 0

    @property
    def is_busy(self) -> bool:
        return self._work is not None

    def assign(self, work: Callable[[], object]) -> None:
        self._work = work

    def run(self, slow_seconds: float = -1, on_slow: Callable[[], None] = lambda: None) -> None:
        """Let the thread run until it hands back, and raise what its work did. Past `slow_seconds`, call `on_slow`."""
        self._may_run.release()
        if not self._has_stopped.acquire(timeout=slow_seconds):
            on_slow()
            self._has_stopped.acquire()
        if (error := self._error) is not None:
            self._error = None
            raise error

    def give_way(self) -> None:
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
            self.give_way()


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
        with contextlib.ExitStack() as stack:
            for mode in self._modes:
                stack.enter_context(mode())
            self._variables.copy().run(work)


def pausable(work: Callable[[], Result]) -> Pausable[Result]:
    """Make a plain call pausable, such as a pipeline's: it runs in a thread, and pauses wherever it would block."""
    thread = TurnThread()
    results: list[Result] = []
    waiting_for = PAUSE
    is_closed = False

    def give_way(wait: Wait) -> bool:
        nonlocal waiting_for
        if not is_closed:
            waiting_for = wait
            thread.give_way()
        if is_closed:
            raise Interrupted
        return True

    def main() -> None:
        with giving_way(give_way):
            results.append(work())

    thread.assign(partial(ThreadSettings().run, main))
    try:
        while not results:
            if waiting_for.is_over():
                thread.run()
            if thread.is_busy:
                yield waiting_for
        return results.pop()
    finally:
        is_closed = True
        if thread.is_busy and not sys.is_finalizing():  # by when the thread can no longer run
            with contextlib.suppress(Interrupted, Exception):
                thread.run()
        thread.close()
