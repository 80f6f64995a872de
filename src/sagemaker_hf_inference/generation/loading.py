"""Find a model's generator in the cache, or convert it. Either way it is checked against the live model."""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.engines.checking.agreement import log_passed
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile import cache
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.generation.checking import TokenAgreement, check
from sagemaker_hf_inference.generation.generators.base import ConvertedGenerator, Resources
from sagemaker_hf_inference.generation.generators.ctranslate import TextGenerator, WhisperGenerator
from sagemaker_hf_inference.generation.generators.openvino import OpenVinoGenerator


@dataclass(frozen=True)
class Original:
    """A model, with what is needed to convert and check it."""

    model: Any
    tokenizer: Any
    samples: Samples | None  # none for Whisper


@dataclass(frozen=True)
class Converted:
    generator: ConvertedGenerator
    folder: Path
    agreement: TokenAgreement


def converter_for(model: Any) -> type[ConvertedGenerator] | None:
    """The generator that knows a model's architecture, if any does."""
    if is_transformers_before(4, 56):  # whose `generate` cannot be stopped before its loop, to say what a call asks for
        return None
    return next((kind for kind in (OpenVinoGenerator, TextGenerator, WhisperGenerator) if kind.supports(model)), None)


def converted(
    kind: type[ConvertedGenerator], original: Original, precision: str, resources: Resources, options: EngineOptions
) -> Converted:
    def opened(folder: Path) -> Converted:
        generator = kind(folder, original.model, precision, resources)
        agreement = check(generator, original.model, original.samples)
        log_passed(agreement, precision)
        return Converted(generator, folder, agreement)

    try:
        kind.version()
    except PackageNotFoundError as error:
        raise CompileError(f"the package {error.name} is missing; it comes with the extra `torch`") from None
    entry = cache.CacheEntry(original.model, kind, precision, options)
    return entry.open(opened, partial(_convert, kind, original, precision))


def _convert(kind: type[ConvertedGenerator], original: Original, precision: str, draft: Path) -> None:
    import torch

    with torch.no_grad():
        kind.convert(original.model, original.tokenizer, precision, draft)
