"""What the user asked of the engines, and what this process has to run them on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Choice:
    """`--engine` and `--precision`, as `select.resolve` has settled them. Only `select` looks at `engine`."""

    engine: str | None = None  # None is `auto`
    precision: str | None = None  # None is what the weights were saved in
    is_explicit: bool = False  # only then is a model from the user's own load_fn changed
    may_compile: bool = True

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
    gpu: int | None = None
    samples: list[Any] | None = field(default=None, repr=False)  # the user's own requests, decoded
    prebuilt: Path | None = None  # a cache that came with the model, and is only read
