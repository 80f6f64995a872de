"""Find the transformers models, and their tokenizers, inside a user's own object."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.engines.checking.samples import Samples, image_rows, text_rows
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import StartupError

_MAX_DEPTH = 6


def encoders_within(holder: Any, options: EngineOptions) -> Iterator[tuple[Any, Samples]]:
    """The encoders in `holder`, each with rows to check it on."""
    for model in filter(is_encoder, models_within(holder)):
        if model.main_input_name == "pixel_values":
            rows_of = partial(image_rows, _preprocessor(holder, model, options, "AutoImageProcessor"))
        else:
            rows_of = partial(text_rows, _preprocessor(holder, model, options, "AutoTokenizer"), model.config)
        yield model, Samples(rows_of(), options.samples and rows_of(options.samples))


def models_within(holder: Any) -> list[Any]:
    modeling = sys.modules.get("transformers.modeling_utils")  # without it there can be none
    return list(_find(holder, modeling.PreTrainedModel, set(), _MAX_DEPTH)) if modeling else []


def is_encoder(model: Any) -> bool:
    parts = {name for name, _ in model.named_children()}
    has_two_towers = {"text_model", "vision_model"} <= parts
    return model.main_input_name in ("input_ids", "pixel_values") and not model.can_generate() and not has_two_towers


def _preprocessor(holder: Any, model: Any, options: EngineOptions, auto_class: str) -> Any:
    import transformers

    kind = transformers.PreTrainedTokenizerBase if auto_class == "AutoTokenizer" else transformers.ImageProcessingMixin
    beside = list(_find(holder, kind, set(), _MAX_DEPTH))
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
