"""Run the rows of several requests by length, in sub-batches. A GPU works on one while the next is being made."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from sagemaker_hf_inference.core.coroutines import Coro, DeviceFuture
from sagemaker_hf_inference.engines.base import Arrays, Engine, Pending
from sagemaker_hf_inference.engines.batching import default_budget, sub_batches


@dataclass(frozen=True)
class Row:
    inputs: Arrays
    take: Callable[[Arrays], None]  # its outputs
    is_wanted: Callable[[], bool]


class RowRunner:
    def __init__(self, engine: Engine, budget: int | None) -> None:
        """`budget` is the most tokens in a sub-batch."""
        self._engine, self._budget = engine, budget or default_budget(engine)
        self._unsorted: list[Row] = []
        self._unsorted_tokens = 0
        self._batches: deque[list[Row]] = deque()
        self._running: tuple[list[Row], Pending[list[Arrays]]] | None = None

    def add(self, row: Row) -> None:
        """Take a row. A device that is idle gets work as soon as there is enough for a full sub-batch."""
        self._unsorted.append(row)
        if not self._engine.is_asynchronous:
            return
        self._unsorted_tokens += self._engine.tokens_in(row.inputs)
        if self._running is None or self._running[1].is_done():
            if not self._batches and self._unsorted_tokens >= self._budget:
                self._sort()
            if self._batches:
                self._start_next()

    def finish(self) -> Coro[None]:
        """Run all that is left, less the rows whose caller has gone by then."""
        self._sort()
        while self._batches:
            self._start_next()
            if self._batches:
                yield None
        if self._running and not (pending := self._running[1]).is_done():
            yield DeviceFuture(pending.is_done)
        self._collect()

    def _sort(self) -> None:
        rows = sorted(self._unsorted, key=lambda row: self._engine.tokens_in(row.inputs))
        self._batches += (rows[part] for part in sub_batches([row.inputs for row in rows], self._engine, self._budget))
        self._unsorted, self._unsorted_tokens = [], 0

    def _start_next(self) -> None:
        """Start a sub-batch, and only then hand out the last one's outputs, so that the device has work meanwhile."""
        if not (rows := [row for row in self._batches.popleft() if row.is_wanted()]):
            return
        pending = self._engine.start_rows([row.inputs for row in rows])
        self._collect()
        self._running = rows, pending
        if not self._engine.is_asynchronous:
            self._collect()

    def _collect(self) -> None:
        if self._running:
            (rows, pending), self._running = self._running, None
            for row, outputs in zip(rows, pending.result(), strict=True):
                row.take(outputs)
