"""What the user asked of the engines, and what this process has to run them on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class EngineOptions:
    engine: str | None  # None is `auto`, but leaves a model from the user's own load_fn as it is
    precision: str | None  # None is what the weights were saved in
    threads: int
    cache: Path
    scratch: Path | None = None  # shared by the workers of one server, and gone with it
    folder: Path | None = None  # the model's
    gpu: int | None = None
    samples: list[Any] | None = field(default=None, repr=False)  # the user's own requests, decoded
    prebuilt: Path | None = None  # a cache that came with the model, and is only read

    @property
    def is_explicit(self) -> bool:
        return self.engine is not None or self.precision is not None

    @property
    def wants_cpu(self) -> bool:
        return self.engine in ("onnx", "openvino") or self.precision == "int8"

    @property
    def may_fall_back(self) -> bool:
        return self.engine in (None, "auto") and self.precision in (None, "fp32")
