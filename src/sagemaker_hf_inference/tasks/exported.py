"""Pipelines over a model that came as a compiled graph, with no weights for transformers to load."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference import hardware
from sagemaker_hf_inference.engines.backends import neuron, prebuilt
from sagemaker_hf_inference.engines.backends.tensorflow import SavedModelEngine
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.checking import samples
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.patching.stand_in import as_model
from sagemaker_hf_inference.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.models import saved_model
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tasks.pipelines import has_torch_weights, load_pipeline

_SPECIAL_TOKENS = {
    "pad_token": ("[PAD]", "<pad>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "unk_token": ("[UNK]", "<unk>"),
    "mask_token": ("[MASK]", "<mask>"),
}


def stored_pipeline(task: str, folder: Path, settings: Settings, options: EngineOptions) -> Any:
    """None for a folder whose weights transformers is to load."""
    if _is_for_neuron(folder, options):
        return _on_neuron(task, folder, settings, options)
    has_weights = has_torch_weights(folder) or any(folder.glob("tf_model*"))
    if (saved := saved_model.newest(folder)) and (options.engine == "tensorflow" or not has_weights):
        config = _config(folder, settings)
        tokenizer = _tokenizer(folder, config)
        engine = prebuilt.probed(SavedModelEngine(saved, config), config, samples.text_rows(tokenizer, config))
        return load_pipeline(task, folder, settings, model=as_model(engine, config), tokenizer=tokenizer, device=-1)
    if has_weights or not (graph := prebuilt.find_onnx(folder)):
        return None
    if not find_spec("torch"):
        raise MissingExtraError("An ONNX model", "torch")
    import transformers

    config = _config(folder, settings)
    if task.startswith("image-"):
        parts = {"image_processor": transformers.AutoImageProcessor.from_pretrained(folder)}
        rows = samples.image_rows(parts["image_processor"])
    else:
        parts = {"tokenizer": _tokenizer(folder, config)}
        rows = samples.text_rows(parts["tokenizer"], config)
    model = as_model(prebuilt.open_onnx(graph, config, rows, options), config)
    return load_pipeline(task, folder, settings, model=model, device=-1, **parts)


def _is_for_neuron(folder: Path, options: EngineOptions) -> bool:
    if options.engine in (None, "auto"):
        return neuron.is_compiled(folder) or hardware.neuron_core_count() > 0
    return options.engine == "neuron"


def _on_neuron(task: str, folder: Path, settings: Settings, options: EngineOptions) -> Any:
    if task not in neuron.HEADS:  # generation, images and speech run in optimum-neuron's own pipelines
        if neuron.is_compiled(folder):
            return neuron.sdk().pipeline(task, model=str(folder))
        shapes = neuron.export_shapes(settings)
        traced = {"input_shapes": shapes, "compiler_args": {"disable_neuron_cache": True}}
        how = shapes if task == "text-generation" else traced
        return neuron.sdk().pipeline(task, model=str(folder), export=True, **how)
    config = _config(folder, settings)
    tokenizer = _tokenizer(folder, config)

    def rows_of(max_tokens: int) -> list[Arrays]:
        tokenizer.model_max_length = max_tokens
        return samples.text_rows(tokenizer, config, options.samples)

    engine = neuron.open_neuron(task, folder, settings, options, rows_of)
    tokenizer.model_max_length = engine.max_tokens
    return load_pipeline(task, folder, settings, model=as_model(engine, config), tokenizer=tokenizer, device=-1)


def _config(folder: Path, settings: Settings) -> Any:
    import transformers

    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)


def _tokenizer(folder: Path, config: Any) -> Any:
    import transformers

    if (folder / "tokenizer_config.json").exists():
        return transformers.AutoTokenizer.from_pretrained(folder)
    if not (folder / "tokenizer.json").exists():
        raise StartupError(f"{folder} has no tokenizer.json. Save the tokenizer there with save_pretrained.")
    # The model type's own class would put its defaults, such as lower-casing, over what the file says.
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (getattr(config, "type_vocab_size", 1) > 1)]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), model_input_names=names
    )
    known = tokenizer.get_vocab()
    for role, spellings in _SPECIAL_TOKENS.items():
        setattr(tokenizer, role, next((token for token in spellings if token in known), None))
    return tokenizer
