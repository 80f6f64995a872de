"""Find a model's generator in the cache, or convert it. Either way it is checked against the live model."""

import json
import logging
import shutil
import warnings
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from typing import Any

from filelock import FileLock

from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.engines.base import CompileError, first_line
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile import building, cache
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.generation.checking import TokenAgreement, check
from sagemaker_hf_inference.generation.generators.base import ConvertedGenerator, Resources
from sagemaker_hf_inference.generation.generators.ctranslate import TextGenerator, WhisperGenerator
from sagemaker_hf_inference.generation.generators.openvino import OpenVinoGenerator

logger = logging.getLogger(__name__)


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
        try:
            generator = kind(folder, original.model, precision, resources)
            agreement = check(generator, original.model, original.samples)
        except Exception as error:  # a damaged file fails in each library's own way
            raise CompileError(first_line(error)) from error
        logger.info("Checked against the original model: %s%s", agreement, agreement.reason_at(precision))
        return Converted(generator, folder, agreement)

    def found(folder: Path | None) -> Converted | None:
        try:
            return opened(folder) if folder and (folder / cache.MANIFEST).exists() else None
        except CompileError as error:
            logger.warning("The engine in %s is not used: %s", folder, error)
            return None

    try:
        kind.version()
    except PackageNotFoundError as error:
        raise CompileError(f"the package {error.name} is missing; it comes with the extra `torch`") from None
    folder = building.place_of(original.model, kind, precision, options)
    stamp = _stamp_of(folder)
    if ready := found(building.shipped_twin(folder, options)) or found(folder):
        return ready
    with FileLock(folder.with_suffix(".lock")):  # one worker converts for all
        if _stamp_of(folder) == stamp:
            building.build_once(folder, partial(_convert, kind, original, precision), kind, precision, options)
    return opened(folder)


def _stamp_of(folder: Path) -> int | None:
    """Changes when another worker converts the model."""
    try:
        return (folder / cache.MANIFEST).stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _convert(kind: type[ConvertedGenerator], original: Original, precision: str, draft: Path) -> None:
    import torch

    warnings.simplefilter("ignore")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    with torch.no_grad():
        kind.convert(original.model, original.tokenizer, precision, draft)
    manifest = {"format": cache.FORMAT, "runtime": kind.name, "precision": precision}
    (draft / cache.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
