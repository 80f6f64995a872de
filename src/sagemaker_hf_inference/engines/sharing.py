"""Where a model call from a request's own thread gives way, so that several requests' calls run as one batch."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.batching import run_all

if TYPE_CHECKING:
    from sagemaker_hf_inference.patches.engines.guarded import GuardedEngine


class Sharer(Protocol):
    """The request that a thread is running."""

    def wait_for(self, engine: "GuardedEngine", rows: Sequence[Arrays]) -> list[Arrays] | None:
        """Give way until the rows have run beside others. None means that the caller must run them itself."""

    def model_has_changed(self) -> None:
        """Called when a model that the request uses is no longer as it was loaded."""


class _Thread(threading.local):
    sharer: Sharer | None = None


this_thread = _Thread()


def run_rows(engine: "GuardedEngine", rows: Sequence[Arrays]) -> list[Arrays]:
    """The outputs of an unchanged model for each row: in a shared batch if this thread is a request's, else at once."""
    outputs = this_thread.sharer.wait_for(engine, rows) if this_thread.sharer else None
    if outputs is None:
        return engine.run_unchecked(partial(run_all, engine.inner, budget=engine.batch_tokens), rows)
    return outputs


def report_change() -> None:
    if this_thread.sharer:
        this_thread.sharer.model_has_changed()
