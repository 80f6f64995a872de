"""Static batching: for generators that write a batch from start to end, and cannot take a job in between."""

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.generation.generators.base import Failed, Generator, Job


@dataclass(eq=False)
class Batch:
    key: Hashable
    jobs: list[Job]
    work: Coro[None]


class BatchGenerator(Generator):
    """A batch takes the jobs that are waiting with the same options, as far as the cache has room for them."""

    def __init__(self, cache_tokens: int, batch_size: int) -> None:
        Generator.__init__(self, cache_tokens)
        self._batch_size = batch_size
        self._running: list[Batch] = []  # oldest first

    @abstractmethod
    def _run(self, jobs: list[Job]) -> Coro[None]:
        """Write a batch, and pause after each step."""

    @abstractmethod
    def _tokens_of(self, job: Job) -> int:
        """The most that a job has in the cache."""

    @abstractmethod
    def _may_start(self, key: Hashable) -> bool:
        """Whether a batch of the jobs with this key may start now."""

    def _may_go_on(self, batch: Batch) -> bool:
        return True

    def _key_of(self, job: Job) -> Hashable:
        assert job.options
        return job.options.batch_key, len(job.prompt)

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
        started = {job for batch in self._running for job in batch.jobs}
        waiting: dict[Hashable, list[Job]] = {}
        for job in self._jobs:
            if job not in started:
                waiting.setdefault(self._key_of(job), []).append(job)
        for key, jobs in waiting.items():
            if self._may_start(key):
                size = min(len(jobs), self._batch_size)
                while size > 1 and size * max(map(self._tokens_of, jobs[:size])) > self.cache_tokens:
                    size -= 1
                self._running.append(Batch(key, jobs[:size], self._run(jobs[:size])))

    def _end(self, batch: Batch, error: Exception) -> None:
        """Drop a batch, and fail those of its jobs that have not finished."""
        self._running.remove(batch)
        for job in batch.jobs:
            job.end(Failed(error))

    def _release(self, job: Job) -> None:
        for batch in [batch for batch in self._running if all(one.is_done for one in batch.jobs)]:
            self._running.remove(batch)
            batch.work.close()

    def _reset(self) -> None:
        running, self._running = self._running, []
        for batch in running:
            batch.work.close()
