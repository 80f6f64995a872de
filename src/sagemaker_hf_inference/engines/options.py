"""What the user asked of the engines, and what this process has to run them on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.messages import Sharing
from sagemaker_hf_inference.core.settings import Settings

AUTO_SECONDS = 60  # for a compile that can fall back; a longer wait would look like a hang


@dataclass(frozen=True)
class Choice:
    """`--engine` and `--precision`, as `select.resolve` has settled them."""

    engine: str | None = None  # None is `auto`
    precision: str | None = None  # None is what the weights were saved in

    @property
    def is_named(self) -> bool:
        """Whether a flag or an optimized folder names an engine or a precision, which must then be used."""
        return bool(self.engine or self.precision)

    @property
    def may_fall_back(self) -> bool:
        """Whether the original model is as much what was asked for as any engine."""
        return self.engine is None and self.precision in (None, "fp32")


@dataclass(frozen=True)
class EngineOptions:
    choice: Choice
    threads: int
    cache: Path
    timeout: float  # seconds, for each child process
    scratch: Path | None = None  # shared by the workers of one version of a model, and gone with it
    folder: Path | None = None  # the model's
    has_gpu: bool = False
    samples: list[Any] | None = field(default=None, repr=False)  # the user's own requests, decoded
    prebuilt: Path | None = None  # a cache that came with the model, and is only read
    compile_timeout: float | None = None  # as the user set it
    batch_tokens: int | None = None  # likewise
    in_script: bool = True  # a hook can reach the model, and so may change it
    from_load_fn: bool = False  # or given to `accelerate`
    sharing: Sharing = Sharing.ALONE  # how the calls of a model may come to be shared between requests
    batch_size: int = 32
    kv_cache_tokens: int | None = None  # as the user set it
    prefix_cache: bool = False
    is_adaptable: bool = False  # requests may choose adapters
    cache_bytes: int = Settings.cache_bytes
    # While a CUDA graph is captured, this has transformers leave out its shortcuts that read a mask's values.
    as_if_traced: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def batches_hooks(self) -> bool:
        """Whether even a model that stays on torch gets its calls shared."""
        return self.sharing is Sharing.OVERLAPPED

    @property
    def overlaps(self) -> bool:
        """Whether several requests may be in a model's `generate` at once."""
        return self.sharing is not Sharing.ALONE

    @property
    def is_implicit(self) -> bool:
        """Whether the model is the script's own and nobody asked for an engine, so that none may get in its way."""
        return self.from_load_fn and not self.choice.is_named

    @property
    def compile_seconds(self) -> float:
        return self.compile_timeout or (AUTO_SECONDS if self.choice.may_fall_back else self.timeout)
