"""The one interface of all generators: add a job, cancel it, and take a step, which gives the jobs their events."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from sagemaker_hf_inference.engines.backends.eager import is_fp32
from sagemaker_hf_inference.engines.base import first_line

logger = logging.getLogger(__name__)

_SHARED_PREFIX = 64  # tokens; fewer are not worth a step's wait


@dataclass(frozen=True)
class Options:
    """How to write one sequence, once `generate` has settled its arguments and the model's defaults."""

    max_new_tokens: int
    ends: tuple[int, ...] = ()  # the tokens that end it
    samples: bool = False
    beams: int = 1
    length_penalty: float = 1
    early_stopping: bool | str = False
    processors: tuple[Any, ...] = ()  # of the logits, in the order that `generate` would apply them
    rules: Mapping[str, Any] | None = field(default_factory=dict)  # what those do, by name, unless one is unknown

    def needs_only(self, *rules: str) -> bool:
        """Whether all its processors are known, and among these rules."""
        return self.rules is not None and self.rules.keys() <= set(rules)

    @property
    def batch_key(self) -> str:
        """A key that is equal for jobs which may share a batch that has one set of options."""
        search = self.beams, self.length_penalty, self.early_stopping
        return repr((self.max_new_tokens, self.ends, self.samples, search, self.rules))


@dataclass(frozen=True)
class NewToken:
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, with their log probabilities


@dataclass(frozen=True)
class Finished:
    output: Any = None  # of `generate`, for a job that is a whole call


@dataclass(frozen=True)
class Failed:
    error: BaseException


Event = NewToken | Finished | Failed


@dataclass(eq=False)
class Job:
    """One sequence to write. Without options it is a whole call, which only `generate` itself can answer."""

    options: Options | None
    prompt: list[int] = field(default_factory=list)  # the tokens that the new ones follow
    source: Any = None  # for an encoder: an array of token ids, or of a recording's features
    padding: list[int] = field(default_factory=list)  # before the prompt, where only logits processors see it
    seed: int | None = None  # that the caller chose
    logprobs: int | None = None  # None if they are not wanted, or else for how many alternatives too
    generate: Callable[..., Any] | None = None  # the original, with the arguments of the job's call in `keywords`
    keywords: Mapping[str, Any] = field(default_factory=dict)

    events: deque[Event] = field(default_factory=deque)
    written: list[int] = field(default_factory=list)
    first_token_at: float | None = None
    last_token_at: float | None = None  # unless the tokens came all at once
    is_done: bool = False  # it has had its last event, or was cancelled

    @property
    def source_length(self) -> int:
        """The positions that the encoder gives. Whisper's makes one of two frames."""
        if self.source is None:
            return 0
        return len(self.source) if self.source.ndim == 1 else self.source.shape[-1] // 2

    def write(self, token: NewToken) -> None:
        """Add a token, and finish the job if that is an end token or reaches its length."""
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at
        self.written.append(token.id)
        if self.options and (token.id in self.options.ends or len(self.written) >= self.options.max_new_tokens):
            self.events.extend([token, Finished()])  # at once, so that no other thread sees one without the other
            self.is_done = True
        else:
            self.events.append(token)

    def write_all(self, ids: Iterable[int]) -> None:
        for token in ids:
            if not self.is_done:
                self.write(NewToken(token))
        self.last_token_at = None
        self.end(Finished())

    def end(self, event: Finished | Failed) -> None:
        if not self.is_done:
            self.events.append(event)
            self.is_done = True


class Generator(ABC):
    """Writes tokens for many jobs. Any thread may add, cancel and step; a step is for all jobs, whoever takes it."""

    name: ClassVar[str]
    only_for_overlap: ClassVar[bool] = False  # it is no quicker than `generate` for a request that runs alone
    precision = "fp32"

    def __init__(self, cache_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self._added: deque[Job] = deque()
        self._jobs: list[Job] = []  # oldest first
        self._turn = threading.Condition()
        self._is_busy = False

    @abstractmethod
    def accepts(self, job: Job) -> bool:
        """Whether it can honour all of a job's options."""

    def add(self, job: Job) -> None:
        self._added.append(job)

    def cancel(self, job: Job) -> None:
        """Free a job's place, now or at the end of the step that is under way."""
        job.is_done = True
        with self._exclusively(waits=False) as is_ours:
            if is_ours:
                self._release_done()

    def step(self) -> None:
        """Take in the added jobs and advance them all. An error fails every job, and is not raised."""
        with self._exclusively(waits=True) as is_ours:
            if not is_ours:
                return
            try:
                while self._added:
                    if not (job := self._added.popleft()).is_done:
                        self._jobs.append(job)
                self._release_done()
                if self._jobs:
                    self._step()
                    self._release_done()
            except Exception as error:
                logger.warning("A step on %s failed: %s", self, first_line(error))
                self._fail_all(error)

    @abstractmethod
    def _step(self) -> None: ...

    @abstractmethod
    def _release(self, job: Job) -> None:
        """Let go of a job that has ended or was cancelled."""

    @abstractmethod
    def _reset(self) -> None:
        """Forget all jobs, after a failure that may have left the engine in any state."""

    def _release_done(self) -> None:
        for job in [job for job in self._jobs if job.is_done]:
            self._jobs.remove(job)
            self._release(job)

    def _fail_all(self, error: Exception) -> None:
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.end(Failed(error))
        self._reset()

    @contextmanager
    def _exclusively(self, *, waits: bool) -> Iterator[bool]:
        """Whether the turn is this thread's. If it is another's, that one's step serves this thread too."""
        with self._turn:
            if is_ours := not self._is_busy:
                self._is_busy = True
            elif waits:
                self._turn.wait()
        try:
            yield is_ours
        finally:
            if is_ours:
                with self._turn:
                    self._is_busy = False
                    self._turn.notify_all()

    def __str__(self) -> str:
        return f"{self.name}, {self.precision}"


@dataclass(frozen=True)
class Resources:
    """What a generator may use."""

    threads: int
    cache_tokens: int
    batch_size: int
    prefix_cache: bool = False  # with it, an answer's speed shows whether another prompt began in the same way


class ConvertedGenerator(Generator):
    """A generator that runs its own copy of a model, which is kept in a folder."""

    def __init__(self, folder: Path, model: Any, precision: str, resources: Resources) -> None:
        super().__init__(resources.cache_tokens)
        self.precision = precision

    @staticmethod
    @abstractmethod
    def version() -> str: ...

    @staticmethod
    @abstractmethod
    def supports(model: Any) -> bool: ...

    @staticmethod
    @abstractmethod
    def convert(model: Any, tokenizer: Any, precision: str, folder: Path) -> None: ...


def waits_for_prefix(job: Job, started: Iterable[Job]) -> bool:
    """Whether another job is reading this one's beginning, which will then be in the cache."""
    if len(job.prompt) < _SHARED_PREFIX:
        return False
    prefix = job.prompt[:_SHARED_PREFIX]
    alike = [one for one in started if one.prompt[:_SHARED_PREFIX] == prefix]
    return bool(alike) and not any(one.written for one in alike)


def precision_of(model: Any) -> str:
    return "fp32" if is_fp32(model) else "half"


def start_token_of(model: Any) -> int | None:
    """The token with which an encoder-decoder's decoder begins."""
    configs = model.generation_config, model.config
    tokens = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in configs)
    return next((token for token in tokens if isinstance(token, int)), None)


def seed_of(job: Job) -> int:
    """The caller's seed, or else one from torch, so that a script which seeds torch still repeats itself."""
    import torch

    return int(torch.randint(2**32, ())) if job.seed is None else job.seed % 2**32


def token_from(scores: Any, token: int, logprobs: int | None) -> NewToken:
    """A token that was picked from one row of scores, with as many log probabilities as are wanted."""
    if logprobs is None:
        return NewToken(token)
    values = scores.float().log_softmax(-1).clamp(min=-1e4)  # JSON has no infinity
    best = values.topk(min(logprobs, len(values)))
    return NewToken(token, float(values[token]), tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
