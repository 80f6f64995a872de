"""Pipelines over a model that came as a compiled graph, with no weights for transformers to load."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends import neuron, prebuilt
from sagemaker_hf_inference.engines.base import Arrays, Engine
from sagemaker_hf_inference.engines.checking import samples
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.select import Kind
from sagemaker_hf_inference.models.files import newest_saved_model, torch_weights
from sagemaker_hf_inference.models.sentence_layout import has_pooling_in_graph
from sagemaker_hf_inference.patches.engines.stand_in import as_model
from sagemaker_hf_inference.tasks import on_neuron
from sagemaker_hf_inference.tasks.pipelines import load_part, load_pipeline

logger = logging.getLogger(__name__)

_SPECIAL_TOKENS = {
    "pad_token": ("[PAD]", "<pad>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "unk_token": ("[UNK]", "<unk>"),
    "mask_token": ("[MASK]", "<mask>"),
}


def exported_pipeline(task: str, folder: Path, settings: Settings, options: EngineOptions) -> Any:
    """The pipeline on a folder's compiled graph, or None if transformers is to load its weights."""
    kind = select.kind_to_load(_kinds_in(folder), options.choice)
    if kind == Kind.NEURON:
        return _on_neuron(task, folder, settings, options)
    if kind == Kind.SAVED_MODEL and (saved := newest_saved_model(folder)):
        config = _config(folder, settings)
        tokenizer = _tokenizer(folder, config, settings)
        engine = prebuilt.probed(open_saved_model(saved, config, options), config, samples.text_rows(tokenizer, config))
        return load_pipeline(task, folder, settings, model=as_model(engine, config), tokenizer=tokenizer, device=-1)
    if kind == Kind.ONNX:
        return _on_onnx(task, folder, settings, options)
    return None


def runs_on_neuron(folder: Path, options: EngineOptions) -> bool:
    return select.kind_to_load(_kinds_in(folder), options.choice) == Kind.NEURON


def open_saved_model(folder: Path, config: Any, options: EngineOptions) -> Engine:
    """Open a SavedModel as it is, whatever the flags say: it has no other engine or precision."""
    if options.choice.is_explicit:
        logger.info("A SavedModel runs on tensorflow, as it was saved")
    return select.entry_for(Kind.SAVED_MODEL, Choice()).open(folder, config)


def _kinds_in(folder: Path) -> list[Kind]:
    found = {
        Kind.NEURON: neuron.is_compiled(folder) or hardware.neuron_core_count() > 0,
        Kind.ENCODER: bool(torch_weights(folder)),
        Kind.KERAS: any(folder.glob("tf_model*")),
        Kind.SAVED_MODEL: newest_saved_model(folder),
        Kind.ONNX: prebuilt.onnx_files(folder),
    }
    return [kind for kind, is_there in found.items() if is_there]


def _on_onnx(task: str, folder: Path, settings: Settings, options: EngineOptions) -> Any:
    graph = prebuilt.find_onnx(folder)
    entry = select.entry_for(Kind.ONNX, options.choice)
    if not find_spec("torch"):
        raise MissingExtraError("An ONNX model", "torch")
    config = _config(folder, settings)
    parts = _preprocessor(task, folder, config, settings)
    if "tokenizer" in parts:
        rows = samples.text_rows(parts["tokenizer"], config)
    else:
        rows = samples.image_rows(parts["image_processor"])
    model = as_model(entry.open(graph, config, rows, options.threads), config)
    return load_pipeline(task, folder, settings, model=model, device=-1, **parts)


def _on_neuron(task: str, folder: Path, settings: Settings, options: EngineOptions) -> Any:
    entry = select.entry_for(Kind.NEURON, options.choice, on_cpu=False)
    if task not in neuron.HEADS:
        return on_neuron.own_pipeline(task, folder, settings, options)
    config = _config(folder, settings)
    parts = _preprocessor(task, folder, config, settings)

    def rows_of(max_tokens: int | None) -> list[Arrays]:
        if "tokenizer" not in parts:
            return samples.image_rows(parts["image_processor"], options.samples)
        parts["tokenizer"].model_max_length = max_tokens or parts["tokenizer"].model_max_length
        return samples.text_rows(parts["tokenizer"], config, options.samples)

    engine = entry.open(neuron.HEADS[task], folder, settings, options, rows_of, has_pooling_in_graph(folder))
    if engine.max_tokens:
        parts["tokenizer"].model_max_length = engine.max_tokens
    return load_pipeline(task, folder, settings, model=as_model(engine, config), device=-1, **parts)


def _config(folder: Path, settings: Settings) -> Any:
    return load_part("AutoConfig", folder, settings)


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
