"""The one interface of all generators: add a sequence, cancel it, and take a step, which adds tokens to all."""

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

from sagemaker_hf_inference.core.generation import SamplingParams, Token, set_fields
from sagemaker_hf_inference.engines.adapters.lora import Lora
from sagemaker_hf_inference.engines.backends.eager import is_fp32
from sagemaker_hf_inference.engines.base import first_line

logger = logging.getLogger(__name__)

_SHARED_PREFIX = 64  # tokens; fewer are not worth a step's wait


class ResolvedParams(SamplingParams, kw_only=True):
    """The options of a call once `generate` has added the model's defaults. Here None means that one is off."""

    max_new_tokens: int
    eos_token_id: list[int] = []  # noqa: RUF012 (msgspec copies it)
    return_timestamps: bool | None = None  # Whisper's, with the next
    max_initial_timestamp_index: int | None = None
    has_other_processors: bool | None = None  # logits processors that no field stands for

    @property
    def has_state(self) -> bool:
        """Whether its logits processors may keep something of one sequence, and so can be neither shared nor reused."""
        return bool(self.grammar or self.has_other_processors)


@dataclass(eq=False)
class Sequence:
    """One sequence to generate, and its tokens so far."""

    params: ResolvedParams
    prompt: list[int] = field(default_factory=list)  # the tokens that the new ones follow
    source: Any = None  # for an encoder: an array of token ids, or of a recording's features
    padding: list[int] = field(default_factory=list)  # before the prompt, where only logits processors see it
    logprobs: int | None = None  # None if they are not wanted, or else for how many alternatives too
    stream: bool = False  # someone reads each token as it comes
    adapter: Lora | None = None
    # For the generators on torch: the logits processors that do what `params` says, and the call that they came from.
    processors: tuple[Any, ...] = ()
    generate: Callable[..., Any] | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    tokens: list[Token] = field(default_factory=list)
    error: BaseException | None = None
    has_ended: bool = False  # by a failure or a cancellation, whatever its tokens are
    first_token_at: float | None = None
    last_token_at: float | None = None  # unless the tokens came all at once

    @property
    def is_done(self) -> bool:
        """It is read off the tokens, so that no thread sees the last one before the end."""
        if self.has_ended or not self.tokens:
            return self.has_ended
        return len(self.tokens) >= self.params.max_new_tokens or self.tokens[-1].id in self.params.eos_token_id

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def options(self) -> set[str]:
        """The names of the options that a generator must honour, beside the length, the end tokens and the seed."""
        wanted = {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs}
        names = {*set_fields(self.params), *(name for name, is_wanted in wanted.items() if is_wanted)}
        return names - {"max_new_tokens", "eos_token_id", "seed"}

    @property
    def source_length(self) -> int:
        """The positions that the encoder gives. Whisper's makes one of two frames."""
        if self.source is None:
            return 0
        return len(self.source) if self.source.ndim == 1 else self.source.shape[-1] // 2

    def append(self, token: Token) -> None:
        if not self.is_done:
            self.last_token_at = time.monotonic()
            self.first_token_at = self.first_token_at or self.last_token_at
            self.tokens.append(token)

    def finish_with(self, ids: Iterable[int]) -> None:
        for token in ids:
            self.append(Token(token))
        self.last_token_at, self.has_ended = None, True

    def fail(self, error: BaseException) -> None:
        if not self.is_done:
            self.error, self.has_ended = error, True


class Generator(ABC):
    """Makes tokens for many sequences. Any thread may add, cancel and step; a step is for all, whoever takes it."""

    name: ClassVar[str]
    only_for_overlap: ClassVar[bool] = False  # it is no quicker than `generate` for a request that runs alone
    honours: ClassVar[frozenset[str] | None]  # the names of the options that it can follow; None for all
    precision = "fp32"

    def __init__(self, cache_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self._added: deque[Sequence] = deque()
        self._seqs: list[Sequence] = []  # oldest first
        self._turn = threading.Condition()
        self._is_busy = False

    def accepts(self, seq: Sequence) -> bool:
        """Whether it would give a sequence exactly the tokens that `generate` would."""
        is_honoured = self.honours is None or seq.options <= self.honours
        return is_honoured and (seq.adapter is None or self._takes(seq.adapter)) and self._fits(seq)

    def _takes(self, adapter: Lora) -> bool:
        return False

    @abstractmethod
    def _fits(self, seq: Sequence) -> bool:
        """Whether it can take the values of a sequence's options, and its length."""

    def add(self, seq: Sequence) -> None:
        self._added.append(seq)

    def cancel(self, seq: Sequence) -> None:
        """Free a sequence's place, now or at the end of the step that is under way."""
        seq.has_ended = True
        with self._exclusively(waits=False) as is_ours:
            if is_ours:
                self._release_done()

    def step(self) -> None:
        """Take in the added sequences and advance them all. An error fails every sequence, and is not raised."""
        with self._exclusively(waits=True) as is_ours:
            if not is_ours:
                return
            try:
                while self._added:
                    if not (seq := self._added.popleft()).is_done:
                        self._seqs.append(seq)
                self._release_done()
                if self._seqs:
                    self._step()
                    self._release_done()
            except Exception as error:
                logger.warning("A step on %s failed: %s", self, first_line(error))
                self._fail_all(error)

    @abstractmethod
    def _step(self) -> None: ...

    @abstractmethod
    def _release(self, seq: Sequence) -> None:
        """Let go of a sequence that has ended or was cancelled."""

    @abstractmethod
    def _reset(self) -> None:
        """Forget all sequences, after a failure that may have left the engine in any state."""

    def _release_done(self) -> None:
        for seq in [seq for seq in self._seqs if seq.is_done]:
            self._seqs.remove(seq)
            self._release(seq)

    def _fail_all(self, error: Exception) -> None:
        seqs, self._seqs = self._seqs, []
        for seq in seqs:
            seq.fail(error)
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
    is_adaptable: bool = False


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


def waits_for_prefix(seq: Sequence, started: Iterable[Sequence]) -> bool:
    """Whether another sequence is reading this one's beginning, which will then be in the cache."""
    if len(seq.prompt) < _SHARED_PREFIX:
        return False
    prefix = seq.prompt[:_SHARED_PREFIX]
    alike = [one for one in started if one.prompt[:_SHARED_PREFIX] == prefix]
    return bool(alike) and not any(one.tokens for one in alike)


def precision_of(model: Any) -> str:
    return "fp32" if is_fp32(model) else "half"


def start_token_of(model: Any) -> int | None:
    """The token with which an encoder-decoder's decoder begins."""
    configs = model.generation_config, model.config
    tokens = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in configs)
    return next((token for token in tokens if isinstance(token, int)), None)


def seed_of(seq: Sequence) -> int:
    """The caller's seed, or else one from torch, so that a script which seeds torch still repeats itself."""
    import torch

    return int(torch.randint(2**32, ())) if seq.params.seed is None else seq.params.seed % 2**32


def token_from(scores: Any, token: int, logprobs: int | None) -> Token:
    """A token that was picked from one row of scores, with as many log probabilities as are wanted."""
    if logprobs is None:
        return Token(token)
    values = scores.float().log_softmax(-1).clamp(min=-1e4)  # JSON has no infinity
    best = values.topk(min(logprobs, len(values)))
    return Token(token, float(values[token]), list(map(Token, best.indices.tolist(), best.values.tolist())))
