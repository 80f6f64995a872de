"""What the user asked of the engines, and what this process has to run them on."""

import os
from dataclasses import dataclass
from pathlib import Path

from sagemaker_hf_inference import hardware
from sagemaker_hf_inference.settings import Settings


@dataclass(frozen=True)
class EngineOptions:
    engine: str | None  # None is `auto`, but leaves a model from the user's own load_fn as it is
    precision: str | None  # None is what the weights were saved in
    threads: int
    cache: Path
    scratch: Path | None = None  # shared by the workers of one server, and gone with it
    folder: Path | None = None  # the model's
    gpu: int | None = None

    @classmethod
    def from_settings(
        cls, settings: Settings, threads: int, scratch: Path | None, folder: Path | None = None, gpu: int | None = None
    ) -> "EngineOptions":
        cache = settings.cache_folder(scratch)
        return cls(settings.engine, settings.precision, threads, cache, scratch, folder, gpu)

    @property
    def is_explicit(self) -> bool:
        return self.engine is not None or self.precision is not None

    @property
    def may_fall_back(self) -> bool:
        return self.engine in (None, "auto") and self.precision in (None, "fp32")


_of_this_process: EngineOptions | None = None


def use_in_this_process(options: EngineOptions) -> None:
    """A worker's options must reach `accelerate`, which scripts call with nothing but a model."""
    global _of_this_process
    _of_this_process = options


def of_this_process() -> EngineOptions:
    if _of_this_process:
        return _of_this_process
    settings = Settings.read(os.environ)
    return EngineOptions.from_settings(settings, settings.threads or hardware.cpu_count(), None)
