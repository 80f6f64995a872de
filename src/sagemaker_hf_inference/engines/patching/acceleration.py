"""Put the transformers models inside a user's own object on an engine."""

import logging
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.engines.checking.samples import Samples, image_rows, text_rows
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.select import choose_engine
from sagemaker_hf_inference.errors import StartupError

logger = logging.getLogger(__name__)

_DEEPEST = 6


def accelerate_within(holder: Any, options: EngineOptions) -> None:
    """Asked for by name, an engine or precision that nothing in `holder` can take stops start-up."""
    engines = [choose_engine(model, samples, options) for model, samples in encoders_within(holder, options)]
    others = [model for model in models_within(holder) if not _is_encoder(model)]
    on_gpu = [model for model in others if model.device.type != "cpu"]
    for model in others if options.precision == "fp32" else []:
        model.float()
    if options.precision == "half" and on_gpu:
        import torch

        logger.warning("Only encoders are checked against the original; this model is cast to half without a check")
        for model in on_gpu:
            model.to(torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16)
    elif not engines and (options.engine not in (None, "auto", "torch") or options.precision not in (None, "fp32")):
        raise StartupError(
            "--engine and --precision need a PyTorch encoder for text or images, and this model has none: "
            "generation and speech run as they were saved. Leave both out."
        )


def encoders_within(holder: Any, options: EngineOptions) -> Iterator[tuple[Any, Samples]]:
    """Each with rows to check it on."""
    for model in filter(_is_encoder, models_within(holder)):
        if model.main_input_name == "pixel_values":
            rows_of = partial(image_rows, _preprocessor(holder, model, options, "AutoImageProcessor"))
        else:
            rows_of = partial(text_rows, _preprocessor(holder, model, options, "AutoTokenizer"), model.config)
        yield model, Samples(rows_of(), options.samples and rows_of(options.samples))


def models_within(holder: Any) -> list[Any]:
    modeling = sys.modules.get("transformers.modeling_utils")  # without it there can be none
    return list(_find(holder, modeling.PreTrainedModel, set(), _DEEPEST)) if modeling else []


def _is_encoder(model: Any) -> bool:
    parts = {name for name, _ in model.named_children()}
    has_two_towers = {"text_model", "vision_model"} <= parts
    return model.main_input_name in ("input_ids", "pixel_values") and not model.can_generate() and not has_two_towers


def _preprocessor(holder: Any, model: Any, options: EngineOptions, auto_class: str) -> Any:
    import transformers

    kind = transformers.PreTrainedTokenizerBase if auto_class == "AutoTokenizer" else transformers.ImageProcessingMixin
    beside = list(_find(holder, kind, set(), _DEEPEST))
    if len(beside) == 1 and len(models_within(holder)) == 1:
        return beside[0]
    for place in (model.name_or_path, options.folder):
        if place:
            try:
                return getattr(transformers, auto_class).from_pretrained(Path(place).as_posix(), local_files_only=True)
            except (OSError, ValueError, TypeError):
                continue
    raise StartupError(
        f"{type(model).__name__} cannot be checked on an engine without its tokenizer or image processor. "
        "Pass both, as in accelerate((model, tokenizer)), or save them in one folder."
    )


def _find(value: Any, kind: type, seen: set[int], depth: int) -> Iterator[Any]:
    if id(value) in seen or depth == 0 or isinstance(value, str | int | float | type | type(sys)):
        return
    seen.add(id(value))
    if isinstance(value, kind):
        yield value
    elif not type(value).__module__.startswith(("transformers.models.", "logging")):
        parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        for part in list(parts.values() if isinstance(parts, dict) else parts):
            yield from _find(part, kind, seen, depth - 1)
