"""Engines and generators that answer in a model's place, and never from what the model once was."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from sagemaker_hf_inference.core.messages import EngineUse
from sagemaker_hf_inference.engines.adapters.mixing import with_current_adapter
from sagemaker_hf_inference.engines.backends.eager import TorchEngine, placed
from sagemaker_hf_inference.engines.base import Arrays, Engine, Pending
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.discovery import modules_within

if TYPE_CHECKING:  # it imports torch
    from sagemaker_hf_inference.engines.watch import Watch

logger = logging.getLogger(__name__)

# What has run the latest model calls, so that `/info` and `check` report that, and not what was made ready.
_uses: set[EngineUse] = set()
# Whether a request has loaded a model and has yet to end. It keeps its turn, so that no other finds that half done.
is_loading = False


def note_use(use: EngineUse) -> None:
    _uses.add(use)


def take_uses() -> list[EngineUse]:
    """The uses since this was last called."""
    return sorted((_uses.pop() for _ in range(len(_uses))), key=str)  # a script's thread may add one meanwhile


class Sharer(Protocol):
    """The request that a thread is running, whose model calls can run in one batch with other requests'."""

    def wait_for(self, engine: "WatchedEngine", rows: Sequence[Arrays]) -> list[Arrays] | None:
        """Give way until the rows have run beside others. None means that the caller must run them itself."""

    def model_has_changed(self) -> None:
        """Called when a model that the request uses is no longer as it was loaded."""


class _Thread(threading.local):
    sharer: Sharer | None = None


this_thread = _Thread()


def report_change() -> None:
    if this_thread.sharer:
        this_thread.sharer.model_has_changed()


def on_original(model: Any, reason: str | None) -> EngineUse:
    if stored := getattr(model, "stored_engine", None):  # which is all the forward pass that it has
        return EngineUse(stored.name, stored.precision)
    return EngineUse("torch", "half" if "float16" in str(placed(model).dtype) else "fp32", reason)


class Substitute:
    """Something that answers in a model's place, for as long as the model is unchanged."""

    def __init__(self, model: Any, method: str) -> None:
        """`method` tells the log what of the model's runs in its place."""
        self.model = model
        self.watch: Watch | None = None  # none where no script can reach the model
        self._method = method
        self._pid = os.getpid()
        self._has_warned = False
        self._lock = threading.Lock()  # scripts have threads of their own

    def change(self) -> str | None:
        """Why it may not answer for the model now, if anything."""
        if os.getpid() != self._pid:  # a runtime's threads do not survive a fork
            return "the script has forked"
        with self._lock:
            return self.watch.change() if self.watch else None

    def is_current(self) -> bool:
        """Whether it may answer for the model now. The first change that it finds is logged."""
        if change := self.change():
            self.note_original(change)
            if not self._has_warned:
                self._has_warned = True
                name = type(self.model).__name__
                logger.warning("%s runs on its own %s, unbatched, while %s", name, self._method, change)
        return not change

    def on_original(self, reason: str | None) -> EngineUse:
        return on_original(self.model, reason)

    def note_original(self, reason: str) -> None:
        note_use(self.on_original(reason))


class WatchedEngine(Substitute, Engine):
    """Runs on `inner` while the model is unchanged, and on the model itself otherwise."""

    def __init__(self, inner: Engine, model: Any, batch_tokens: int | None) -> None:
        super().__init__(model, "forward pass")
        self.inner, self.batch_tokens = inner, batch_tokens
        self.imitate(inner)

    def run(self, batch: Arrays) -> Arrays:
        if self.is_current():
            return self.run_unchecked(self.inner.run, batch)
        return TorchEngine(self.model, self.signature).run(batch)

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        if self.is_current():
            return self.run_shared(rows)
        report_change()
        return TorchEngine(self.model, self.signature).run_rows(rows)

    def start_rows(self, rows: Sequence[Arrays]) -> Pending[list[Arrays]]:
        if self.is_asynchronous and not this_thread.sharer and self.is_current():
            return self.run_unchecked(self.inner.start_rows, rows)
        return super().start_rows(rows)

    def run_shared(self, rows: Sequence[Arrays]) -> list[Arrays]:
        """The outputs of an unchanged model: from a shared batch if this thread is a request's, else at once."""
        sharer = None if is_loading else this_thread.sharer
        outputs = sharer.wait_for(self, with_current_adapter(rows, self.model)) if sharer else None
        if outputs is None and len(rows) == 1:
            return self.run_unchecked(self.inner.run_rows, rows)
        if outputs is None:
            return self.run_unchecked(partial(run_all, self.inner, budget=self.batch_tokens), rows)
        return outputs

    def run_unchecked(self, run: Callable[[Any], Any], inputs: Any) -> Any:
        """Call a method of `inner`, for one who has just seen that the model is unchanged."""
        with self._lock:  # OpenVINO takes one call at a time
            outputs = run(inputs)
            if self.watch and self.on_accelerator:
                self.watch.accept_own_changes()
        self.note_use()
        return outputs

    def note_use(self) -> None:
        note_use(EngineUse(self.inner.name, self.inner.precision))

    def __str__(self) -> str:
        return str(self.inner)


def engine_of(model: Any) -> WatchedEngine | None:
    """The engine that runs the model's usual calls, if it has one and is still the model that this was made for."""
    engine = installed_in(model)
    return engine if engine and engine.is_current() else None


def engines_within(holder: Any) -> list[WatchedEngine]:
    """The engines that have been put into the models in `holder`, or into their parts."""
    return list(filter(None, map(installed_in, modules_within(holder))))


def installed_in(model: Any) -> WatchedEngine | None:
    engine = getattr(getattr(model, "forward", None), "engine", None)
    return engine if isinstance(engine, WatchedEngine) else None
