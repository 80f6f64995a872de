"""Whether what was made from a model, an engine or a generator, still computes what the model does."""

import logging
import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sagemaker_hf_inference.engines.patching.watch import Watch

logger = logging.getLogger(__name__)


class Substitute:
    """Something that answers in a model's place, for as long as the model is unchanged."""

    def __init__(self, otherwise: str) -> None:
        """`otherwise` tells the log what happens while the model is changed."""
        self.watch: Watch | None = None  # none where no script can reach the model
        self._otherwise = otherwise
        self._pid = os.getpid()
        self._has_warned = False
        self._lock = threading.Lock()  # scripts have threads of their own

    def is_current(self) -> bool:
        """Whether it may answer for the model now. The first change that it finds is logged."""
        if os.getpid() != self._pid:  # a runtime's threads do not survive a fork
            return False
        with self._lock:
            change = self.watch and self.watch.change()
        if change and not self._has_warned:
            self._has_warned = True
            logger.warning("%s, unbatched, while %s", self._otherwise, change)
        return not change
