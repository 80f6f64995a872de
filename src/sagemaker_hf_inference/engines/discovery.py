"""Find the transformers models, and their tokenizers, inside a user's own object."""

import gc
import inspect
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.engines.checking.samples import Samples, image_rows, made_up_rows, text_rows
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.stock import OUR_PACKAGE

logger = logging.getLogger(__name__)

_MAX_DEPTH = 6
_CACHED_FUNCTION = type(cache(len))


def encoders_within(holder: Any, options: EngineOptions) -> Iterator[tuple[Any, Samples]]:
    """The encoders in `holder`, each with rows to check it on."""
    return ((model, samples_for(model, holder, options)) for model in filter(is_encoder, models_within(holder)))


def samples_for(model: Any, holder: Any, options: EngineOptions, whole: Any = None) -> Samples:
    """Rows to check a model on, made with its tokenizer or image processor. At fp32, random tokens will do.

    `whole` is the model that was loaded, if this is one of its towers.
    """
    reads_pictures = model.main_input_name == "pixel_values"
    auto_class = "AutoImageProcessor" if reads_pictures else "AutoTokenizer"
    preprocessor = preprocessor_for(holder, model if whole is None else whole, options, auto_class)
    if preprocessor is None and not reads_pictures and options.choice.precision in (None, "fp32"):
        return Samples(made_up_rows(model.config))
    if preprocessor is None:
        raise StartupError(
            f"{type(model).__name__} cannot be checked on an engine without its tokenizer or image processor. "
            "Pass both, as in accelerate((model, tokenizer)), or save them in one folder."
        )
    of_texts = partial(text_rows, preprocessor, model.config, prose_only=writes_text(model))
    rows_of = partial(image_rows, preprocessor) if reads_pictures else of_texts
    built_in = rows_of()
    try:
        return Samples(built_in, options.samples and rows_of(options.samples))
    except (StartupError, LookupError, TypeError) as error:
        # They may be for the other tower.
        return without_own_samples(built_in, options, error) if whole is None else Samples(built_in)


def without_own_samples(built_in: list[Any], options: EngineOptions, error: Exception) -> Samples:
    """Go on with the built-in rows if the samples may be in a script's own format, and no precision rests on them."""
    if not (options.in_script and options.choice.may_fall_back):
        raise StartupError(str(error)) from None
    logger.info("The engine is checked on built-in inputs, as only the script can read the samples")
    return Samples(built_in)


def models_within(holder: Any) -> list[Any]:
    """The outermost transformers models."""
    modeling = sys.modules.get("transformers.modeling_utils")  # without it there can be none
    return find_within(holder, modeling.PreTrainedModel) if modeling else []


def tokenizers_within(holder: Any) -> list[Any]:
    tokenization = sys.modules.get("transformers.tokenization_utils_base")
    return find_within(holder, tokenization.PreTrainedTokenizerBase) if tokenization else []


def find_within(holder: Any, kind: Any) -> list[Any]:
    return list(_find(holder, kind, set(), _MAX_DEPTH))


def is_encoder(model: Any) -> bool:
    reads_usual = model.main_input_name in ("input_ids", "pixel_values")
    return reads_usual and not model.can_generate() and not has_two_towers(model)


def has_two_towers(model: Any) -> bool:
    """As CLIP has: one encoder for text, and another for pictures or sound."""
    parts = {name for name, _ in model.named_children()}
    return "text_model" in parts and bool(parts & {"vision_model", "audio_model"}) and not model.can_generate()


def has_engine_towers(model: Any, choice: Choice) -> bool:
    """Whether a model's towers get engines of their own. They cannot be cast apart from the layers that join them."""
    is_cast = choice.precision == "half" and choice.engine == "torch"
    return has_two_towers(model) and model.device.type == "cpu" and not is_cast


def has_decoder(model: Any) -> bool:
    is_said = any(getattr(model.config, name, False) for name in ("is_decoder", "is_encoder_decoder"))
    return is_said or any(getattr(module, "is_causal", False) for module in model.modules())


def modules_within(holder: Any) -> Iterator[Any]:
    """The models in `holder`, and all their parts."""
    return (part for model in models_within(holder) for part in model.modules())


def writes_text(model: Any) -> bool:
    """Whether a model generates from text alone, or is Whisper."""
    generation = sys.modules.get("transformers.generation.utils")  # which TensorFlow's models do not need
    if not (generation and isinstance(model, generation.GenerationMixin)) or hasattr(model, "stored_engine"):
        return False
    # Before 4.50 every model inherits `generate`, and before 4.28 that has no streamer to report its tokens.
    if not model.can_generate() or is_transformers_before(4, 28):
        return False
    if model.config.model_type == "whisper":
        return model.main_input_name == "input_features"
    has_own_generate = type(model).generate is not generation.GenerationMixin.generate
    return model.main_input_name == "input_ids" and not has_own_generate and not model.config.sub_configs


def preprocessors_beside(holder: Any) -> list[Any]:
    """The tokenizers and image processors in `holder`, if it has just one model that they can be for."""
    import transformers

    kinds = transformers.PreTrainedTokenizerBase, transformers.ImageProcessingMixin
    return find_within(holder, kinds) if len(models_within(holder)) == 1 else []


def preprocessor_for(holder: Any, model: Any, options: EngineOptions, auto_class: str) -> Any:
    """A model's tokenizer or image processor: the only one in `holder`, or else the one in its folder, or None."""
    import transformers

    kind = transformers.PreTrainedTokenizerBase if auto_class == "AutoTokenizer" else transformers.ImageProcessingMixin
    if len(beside := [one for one in preprocessors_beside(holder) if isinstance(one, kind)]) == 1:
        return beside[0]
    for place in filter(None, (model.name_or_path, options.folder)):
        with suppress(OSError, ValueError, TypeError, ImportError):
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(Path(place).as_posix(), local_files_only=True, trust_remote_code=False)
    return None


def _find(value: Any, kind: Any, seen: set[int], depth: int) -> Iterator[Any]:
    if id(value) in seen or depth == 0 or isinstance(value, str | int | float | type(sys)):
        return
    seen.add(id(value))
    if isinstance(value, kind):
        yield value
    elif isinstance(value, type):
        for part in list(vars(value).values()) if _is_scripts(value) else ():
            yield from _find(part, kind, seen, depth - 1)
    elif not type(value).__module__.startswith(("transformers.models.", "logging")):
        is_layer = hasattr(type(value), "named_children")  # wrappers such as peft's nest deeply, and always end
        for part in _parts_of(value):
            yield from _find(part, kind, seen, min(depth + 1, _MAX_DEPTH) if is_layer else depth - 1)


def _is_scripts(kind: type) -> bool:
    """Whether a class is from a module that we have imported for a script."""
    loader = getattr(sys.modules.get(kind.__module__), "__loader__", None)
    return type(loader).__module__.startswith(OUR_PACKAGE)


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        cells = (part for cell in value.__closure__ or () for part in gc.get_referents(cell))
        return [*cells, *(value.__defaults__ or ()), *vars(value).values()]
    if isinstance(value, _CACHED_FUNCTION):
        return gc.get_referents(value)
    return list(getattr(value, "__dict__", {}).values())
