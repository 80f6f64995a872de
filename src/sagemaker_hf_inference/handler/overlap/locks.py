"""A script's locks. A request that gave way while it held one would stop the next for ever."""

import threading
from typing import Any

from sagemaker_hf_inference.patches.engines.discovery import find_within

_LOCK, _REENTRANT = type(threading.Lock()), type(threading.RLock())


class ScriptLocks:
    def __init__(self, holders: list[Any]) -> None:
        self._locks = find_within(holders, (_LOCK, _REENTRANT, threading.Semaphore))

    def any_is_held(self) -> bool:
        return any(map(_is_held, self._locks))


def _is_held(lock: Any) -> bool:
    if isinstance(lock, threading.Semaphore):
        return lock._value == 0
    return lock.locked() if hasattr(lock, "locked") else lock._is_owned()
