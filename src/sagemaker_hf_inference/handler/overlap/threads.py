"""Threads that take turns with the worker's own: only one of them runs at any moment."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any


class HookThread:
    """Runs one piece of work at a time, which hands control back when it ends or calls `give_way`."""

    def __init__(self) -> None:
        self._may_run, self._has_stopped = threading.Lock(), threading.Lock()
        self._may_run.acquire()
        self._has_stopped.acquire()
        self._work: Callable[[], object] | None = None
        self._error: BaseException | None = None
        thread = threading.Thread(target=self._serve, name="hooks", daemon=True)
        thread.start()
        self.ident = thread.ident or 0

    @property
    def is_busy(self) -> bool:
        return self._work is not None

    def assign(self, work: Callable[[], object]) -> None:
        self._work = work

    def run(self, patience: float, on_slow: Callable[[], None]) -> None:
        """Let the thread run until it hands back, and raise what its work did."""
        self._may_run.release()
        if not self._has_stopped.acquire(timeout=patience):
            on_slow()
            self._has_stopped.acquire()
        if (error := self._error) is not None:
            self._error = None
            raise error

    def give_way(self) -> None:
        self._has_stopped.release()
        self._may_run.acquire()

    def _serve(self) -> None:
        self._may_run.acquire()
        while True:
            try:
                assert self._work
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
