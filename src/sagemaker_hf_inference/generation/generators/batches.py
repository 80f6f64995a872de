"""Static batching: for generators that run a batch from start to end, and take no sequence in between."""

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.generation.generators.base import Generator, Sequence


@dataclass(eq=False)
class Batch:
    key: Hashable
    seqs: list[Sequence]
    work: Coro[None]


class BatchGenerator(Generator):
    """A batch takes the sequences that are waiting with the same options, as far as the cache has room for them."""

    def __init__(self, cache_tokens: int, batch_size: int) -> None:
        Generator.__init__(self, cache_tokens)
        self._batch_size = batch_size
        self._running: list[Batch] = []  # oldest first

    @abstractmethod
    def _run(self, seqs: list[Sequence]) -> Coro[None]:
        """Write a batch, and pause after each step."""

    @abstractmethod
    def _tokens_of(self, seq: Sequence) -> int:
        """The most that a sequence has in the cache."""

    @abstractmethod
    def _may_start(self, key: Hashable) -> bool:
        """Whether a batch of the sequences with this key may start now."""

    def _may_go_on(self, batch: Batch) -> bool:
        return True

    def _key_of(self, seq: Sequence) -> Hashable:
        return repr(replace(seq.params, seed=None)), len(seq.prompt), seq.adapter

    def _step(self) -> None:
        self._start_batches()
        for batch in filter(self._may_go_on, list(self._running)):
            try:
                next(batch.work)
            except StopIteration:
                self._end(batch, RuntimeError("A batch ended before its sequences did."))
            except Exception as error:
                self._end(batch, error)

    def _start_batches(self) -> None:
        started = {seq for batch in self._running for seq in batch.seqs}
        waiting: dict[Hashable, list[Sequence]] = {}
        for seq in self._seqs:
            if seq not in started:
                waiting.setdefault(self._key_of(seq), []).append(seq)
        for key, seqs in waiting.items():
            if self._may_start(key):
                size = min(len(seqs), self._batch_size)
                while size > 1 and size * max(map(self._tokens_of, seqs[:size])) > self.cache_tokens:
                    size -= 1
                self._running.append(Batch(key, seqs[:size], self._run(seqs[:size])))

    def _end(self, batch: Batch, error: Exception) -> None:
        """Drop a batch, and fail those of its sequences that have not finished."""
        self._running.remove(batch)
        for seq in batch.seqs:
            seq.fail(error)

    def _release(self, seq: Sequence) -> None:
        for batch in [batch for batch in self._running if all(one.is_done for one in batch.seqs)]:
            self._running.remove(batch)
            batch.work.close()

    def _reset(self) -> None:
        running, self._running = self._running, []
        for batch in running:
            batch.work.close()
