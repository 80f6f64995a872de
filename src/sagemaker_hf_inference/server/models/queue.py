"""Who goes next. There is no timer: a worker with room takes what is waiting, so batches grow only under load."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import MIB

Entry = TypeVar("Entry")

# A large request is a batch in itself, and small ones should not wait for several of them.
BATCH_BYTES = 8 * MIB


@dataclass
class _Place:
    size: int
    alone: bool = False


class Queue(Generic[Entry]):
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._waiting: OrderedDict[Entry, _Place] = OrderedDict()
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._waiting)

    def put(self, entry: Entry, size: int) -> None:
        if len(self) >= self._max_requests:
            raise _full(f"{self._max_requests} requests", "MMS_JOB_QUEUE_SIZE")
        if self._waiting and self.bytes + size > self._max_bytes:
            raise _full(f"{self._max_bytes} bytes", "SAGEMAKER_HF_QUEUE_BYTES")
        self._waiting[entry] = _Place(size)
        self.bytes += size

    def put_back(self, entry: Entry, size: int, *, alone: bool) -> None:
        """Queue a request again whose worker was lost. It was accepted once, so it goes first, past any limit."""
        self._waiting[entry] = _Place(size, alone)
        self._waiting.move_to_end(entry, last=False)
        self.bytes += size

    def remove(self, entry: Entry) -> bool:
        place = self._waiting.pop(entry, None)
        self.bytes -= place.size if place else 0
        return place is not None

    def take(
        self, limit: int, idle_workers: int = 1, fits: Callable[[Entry], bool] = lambda entry: True
    ) -> list[Entry]:
        """The next batch: the oldest requests that `fits` allows, and no more than a fair share among idle workers."""
        limit = min(limit, math.ceil(len(self) / idle_workers))
        batch: list[Entry] = []
        size = 0
        for entry, place in self._waiting.items():
            if len(batch) == limit:
                break
            if not fits(entry):
                continue
            if batch and (place.alone or size + place.size > BATCH_BYTES):
                break
            batch.append(entry)
            size += place.size
            if place.alone:
                break
        for entry in batch:
            self.remove(entry)
        return batch


def _full(limit: str, variable: str) -> InferenceError:
    return InferenceError(f"The queue is full, at {limit}. Try again shortly, add capacity, or raise {variable}.", 503)
