"""Pipelines over a compiled graph and not transformers' own model: ONNX, a SavedModel, or one for Inferentia."""

import json
import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends import neuron, prebuilt
from sagemaker_hf_inference.engines.backends.onnx import RUNTIMES
from sagemaker_hf_inference.engines.base import Arrays, Engine
from sagemaker_hf_inference.engines.checking import samples
from sagemaker_hf_inference.engines.checking.probing import probe
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.select import Kind
from sagemaker_hf_inference.models.files import newest_saved_model, read_settings, torch_weights
from sagemaker_hf_inference.models.sentence_layout import has_pooling_in_graph
from sagemaker_hf_inference.tasks.pipelines import load_part, load_pipeline

logger = logging.getLogger(__name__)

_SPECIAL_TOKENS = {
    "pad_token": ("[PAD]", "<pad>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "unk_token": ("[UNK]", "<unk>"),
    "mask_token": ("[MASK]", "<mask>"),
}
# Other models of sound are compiled with no mask, so the silence that fills up a recording would change their answers.
_ONLY_ARCHITECTURES = {
    "audio-classification": "ASTForAudioClassification",
    "image-segmentation": "ForSemanticSegmentation",
}
# Options that work on a step's scores, which a chip that draws the tokens does not give. Each has its neutral value.
_NEED_SCORES = {
    **dict.fromkeys(["repetition_penalty", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(
        ["min_p", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "min_length", "min_new_tokens"], 0
    ),
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
}


def exported_pipeline(task: str, folder: Path, settings: Settings, options: EngineOptions) -> Any:
    """The pipeline on a folder's compiled graph, or None if transformers is to load its weights."""
    if runs_on_neuron(folder, options):
        return _on_neuron(task, folder, settings, options)
    has_weights = bool(torch_weights(folder)) or any(folder.glob("tf_model*"))
    saved = newest_saved_model(folder) if select.wants_tensorflow(options.choice) or not has_weights else None
    if not saved and (has_weights or not prebuilt.onnx_files(folder)):
        return None
    if not saved and not find_spec("torch"):
        raise MissingExtraError("An ONNX model", "torch")
    config = load_part("AutoConfig", folder, settings)
    if saved:
        engine = open_saved_model(saved, config, options)
    else:
        runtime = RUNTIMES[select.entry_for(Kind.ONNX, options.choice).engine]
        engine = prebuilt.open_onnx(runtime, folder, config, options.threads)
    parts = _preprocessor(task, folder, config, settings)
    probe(engine, _sample_rows(parts, config, None))
    return load_pipeline(task, folder, settings, model=prebuilt.as_model(engine, config), device=-1, **parts)


def open_saved_model(folder: Path, config: Any, options: EngineOptions) -> Engine:
    """Open a SavedModel as it is, whatever the flags say: it has no other engine or precision."""
    if options.choice.is_named:
        logger.info("A SavedModel runs on tensorflow, as it was saved")
    return prebuilt.open_saved_model(folder, config)


def runs_on_neuron(folder: Path, options: EngineOptions) -> bool:
    if options.choice.engine:
        return options.choice.engine == "neuron"
    return neuron.is_compiled(folder) or hardware.neuron_core_count() > 0


def neuron_refusal(what: str) -> StartupError:
    return StartupError(
        f"{what} cannot run on Inferentia through optimum-neuron's pipelines. Load it in your own load_fn, use another "
        "instance type, or set SAGEMAKER_HF_ENGINE=torch to run it on the host's CPU."
    )


def require_neuron_support(task: str, folder: Path) -> None:
    """Stop start-up for a model that would otherwise run on the host's CPU, or fail deep inside the compiler."""
    architecture = (read_settings(folder / "config.json").get("architectures") or [""])[0]
    if not architecture.endswith(_ONLY_ARCHITECTURES.get(task, "")):
        raise neuron_refusal(f"{architecture or 'The model'}, which is no {_ONLY_ARCHITECTURES[task]},")
    if not (neuron.is_compiled(folder) or torch_weights(folder)):
        raise neuron_refusal("A model without PyTorch weights")


def _on_neuron(task: str, folder: Path, settings: Settings, options: EngineOptions) -> Any:
    select.entry_for(Kind.NEURON, options.choice, on_cpu=False)
    loader = neuron.Loader(folder, settings, options)
    if task not in neuron.HEADS:
        return _optimum_pipeline(task, loader)
    config = load_part("AutoConfig", folder, settings)
    parts = _preprocessor(task, folder, config, settings)

    def rows_of(max_tokens: int | None) -> list[Arrays]:
        if max_tokens and "tokenizer" in parts:
            parts["tokenizer"].model_max_length = max_tokens
        return _sample_rows(parts, config, options.samples)

    engine = loader.encoder(neuron.HEADS[task], rows_of, is_pooled=has_pooling_in_graph(folder))
    if engine.max_tokens:
        parts["tokenizer"].model_max_length = engine.max_tokens
    return load_pipeline(task, folder, settings, model=prebuilt.as_model(engine, config), device=-1, **parts)


def _optimum_pipeline(task: str, loader: neuron.Loader) -> Any:
    """optimum-neuron's own pipeline, for sound and for text generation, which have no engine."""
    folder, settings, parts = loader.folder, loader.settings, {}
    if task == "audio-classification":
        parts["feature_extractor"] = features = load_part("AutoFeatureExtractor", folder, settings)
        model = loader.spectrogram_model(features.max_length, features.num_mel_bins)
    else:
        parts["tokenizer"] = load_part("AutoTokenizer", folder, settings)
        model = _decoder(loader)
    # In batches it would pad prompts on the left, which its own models refuse.
    return neuron.sdk().pipeline(task, model=model, batch_size=1, **parts)


def _decoder(loader: neuron.Loader) -> Any:
    """A decoder that follows generation_config.json, which optimum-neuron does not read."""
    stored, given = read_settings(loader.folder / "generation_config.json"), loader.settings.parameters or {}
    defaults = {name: value for name, value in stored.items() if not name.startswith(("_", "transformers_"))}
    defaults |= {name: given[name] for name in _NEED_SCORES if name in given}
    needs = [name for name, neutral in _NEED_SCORES.items() if defaults.get(name) not in (None, [], neutral)]
    model = loader.decoder(needs_scores=bool(needs))
    if needs and model.neuron_config.on_device_sampling:
        raise StartupError(
            f"The model was compiled to draw tokens on the chip, which cannot follow its default {', '.join(needs)}. "
            "Serve the original model, which is then compiled to draw them on the host, or do without: "
            f"SAGEMAKER_HF_PARAMETERS='{json.dumps({name: _NEED_SCORES[name] for name in needs})}'."
        )
    model.generation_config.update(**defaults)
    return model


def _sample_rows(parts: dict[str, Any], config: Any, own: list[Any] | None) -> list[Arrays]:
    if "tokenizer" in parts:
        return samples.text_rows(parts["tokenizer"], config, own)
    return samples.image_rows(parts["image_processor"], own)


def _preprocessor(task: str, folder: Path, config: Any, settings: Settings) -> dict[str, Any]:
    """The task's image processor or tokenizer, as a keyword argument for its pipeline."""
    if task.startswith("image-"):
        return {"image_processor": load_part("AutoImageProcessor", folder, settings)}
    return {"tokenizer": _tokenizer(folder, config, settings)}


def _tokenizer(folder: Path, config: Any, settings: Settings) -> Any:
    import transformers

    if (folder / "tokenizer_config.json").exists():
        return load_part("AutoTokenizer", folder, settings)
    if not (folder / "tokenizer.json").exists():
        raise StartupError(f"{folder} has no tokenizer.json. Save the tokenizer there with save_pretrained.")
    # The model type's own class would put its defaults, such as lower-casing, over what the file says.
    names = ["input_ids", "attention_mask"]
    if getattr(config, "type_vocab_size", 1) > 1:
        names.append("token_type_ids")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), model_input_names=names
    )
    known = tokenizer.get_vocab()
    for role, spellings in _SPECIAL_TOKENS.items():
        setattr(tokenizer, role, next((token for token in spellings if token in known), None))
    return tokenizer
