"""Which tasks run on Inferentia 2, and optimum-neuron's own pipelines for those that have no engine."""

import logging
import math
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import InputError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.backends import neuron
from sagemaker_hf_inference.engines.compile.neuron import open_decoder, open_sound_model
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.files import read_json, torch_weights
from sagemaker_hf_inference.tasks.pipelines import load_part

logger = logging.getLogger(__name__)

_ON_SOUND = {"audio-classification": "ForAudioClassification", "automatic-speech-recognition": "ForCTC"}
_ONLY_ARCHITECTURES = {"automatic-speech-recognition": "ForCTC", "image-segmentation": "ForSemanticSegmentation"}
# The defaults of a model that still hold where the chip draws the tokens.
_FOLLOWED_ON_CHIP = (
    *("do_sample", "temperature", "top_k", "top_p", "max_new_tokens", "max_length", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)


def refusal(what: str) -> StartupError:
    return StartupError(
        f"{what} cannot run on Inferentia through optimum-neuron's pipelines. Load it in your own load_fn, use another "
        "instance type, or set SAGEMAKER_HF_ENGINE=torch to run it on the host's CPU."
    )


def require_support(task: str, folder: Path) -> None:
    """Stop start-up for a model that would otherwise run on the host's CPU, or fail deep inside the compiler."""
    architecture = ((read_json(folder / "config.json") or {}).get("architectures") or [""])[0]
    if architecture and not architecture.endswith(_ONLY_ARCHITECTURES.get(task, "")):
        raise refusal(f"{architecture}, which is no model {_ONLY_ARCHITECTURES[task]},")
    if not (neuron.is_compiled(folder) or torch_weights(folder)):
        raise refusal("A model without PyTorch weights")


def own_pipeline(task: str, folder: Path, settings: Settings, options: EngineOptions) -> Any:
    parts = {}
    if task != "audio-classification":
        parts["tokenizer"] = load_part("AutoTokenizer", folder, settings)
    if task in _ON_SOUND:
        parts["feature_extractor"] = load_part("AutoFeatureExtractor", folder, settings)
        model = open_sound_model(_ON_SOUND[task], folder, settings, options)
        _fit_sounds(model, parts["feature_extractor"].sampling_rate)
    else:
        model = open_decoder(folder, settings, options)
        _take_defaults(model, folder)
    # In batches it would pad prompts on the left, which its own models refuse.
    return neuron.sdk().pipeline(task, model=model, batch_size=1, **parts)


def compiled_samples(model: Any) -> int | None:
    """How much sound a model reads, if it was compiled for that."""
    shape = getattr(model, "input_static_shapes", {}).get("input_values")
    return shape[1] if shape else None


def _fit_sounds(model: Any, rate: int) -> None:
    """Refuse a sound that is too long, and leave out the frames of the silence that fills up a short one."""
    forward = model.forward
    most = compiled_samples(model) or 0

    def fitted_forward(input_values: Any, **keywords: Any) -> Any:
        if (samples := input_values.shape[1]) > most:
            raise InputError(
                f"The model was compiled for {most / rate:.2f} s of sound, and got {samples / rate:.2f} s. "
                'Send less, or for speech leave out "chunk_length_s".'
            )
        outputs = forward(input_values, **keywords)
        if outputs.logits.ndim == 3:
            outputs["logits"] = outputs.logits[:, : math.ceil(outputs.logits.shape[1] * samples / most)]
        return outputs

    model.forward = fitted_forward


def _take_defaults(model: Any, folder: Path) -> None:
    """Follow generation_config.json, which optimum-neuron does not read, though it may hold a chat's end token."""
    stored = read_json(folder / "generation_config.json") or {}
    defaults = {name: value for name, value in stored.items() if not name.startswith(("_", "transformers_"))}
    if model.neuron_config.on_device_sampling:
        if left := [name for name in defaults if name not in _FOLLOWED_ON_CHIP]:
            logger.warning("The chip draws the tokens, so the model's default %s is not followed", ", ".join(left))
        defaults = {name: value for name, value in defaults.items() if name not in left}
    model.generation_config.update(**defaults)
