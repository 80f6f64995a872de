"""Whether what was made from a model, an engine or a generator, still computes what the model does."""

import logging
import os
import threading
from typing import TYPE_CHECKING, Any

from sagemaker_hf_inference.core.messages import EngineUse
from sagemaker_hf_inference.generation.generators.base import precision_of
from sagemaker_hf_inference.patches.engines import record

if TYPE_CHECKING:
    from sagemaker_hf_inference.patches.engines.watch import Watch

logger = logging.getLogger(__name__)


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
        if stored := getattr(self.model, "stored_engine", None):  # which is all the forward pass that it has
            return EngineUse(stored.name, stored.precision)
        return EngineUse("torch", precision_of(self.model), reason)

    def note_original(self, reason: str) -> None:
        record.note(self.on_original(reason))
