"""Tell a model's task from the files in its folder, and load it as the task's spec says."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Sharing
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import devices, half, select
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.adapter import Adapter
from sagemaker_hf_inference.models.files import newest_saved_model, read_settings
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, Layout, has_pooling_in_graph, is_setfit
from sagemaker_hf_inference.tasks import caller, exported
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.merging import open_adapter
from sagemaker_hf_inference.tasks.pipelines import load_pipeline, preprocessors_for
from sagemaker_hf_inference.tasks.spec import Source, all_specs, canonical, is_stock, parameters_of, spec_named, spec_of
from sagemaker_hf_inference.tasks.standalone import record
from sagemaker_hf_inference.tasks.text.token_ids import TokenIds


def load_default(folder: Path, settings: Settings, options: EngineOptions, *, is_from_hub: bool) -> Task:
    unmerged = None
    if adapter := Adapter.of(folder):
        folder, unmerged = open_adapter(adapter, settings, options)
        options = replace(options, folder=folder)
        if unmerged is not None:
            options = _for_unmerged(unmerged, folder, options)
    is_on_neuron = exported.runs_on_neuron(folder, options)
    task: Task
    if (saved := newest_saved_model(folder)) and not any(folder.glob("tokenizer*.json")) and not is_on_neuron:
        task = TokenIds("token-ids", exported.open_saved_model(saved, None, options), settings, None)
    else:
        name = canonical(settings.task) if settings.task else infer_task(folder)
        if is_on_neuron:
            _require_neuron_support(name, folder)
        adapter_folder = adapter.folder if adapter and unmerged is not None else None
        # Any script may change what the libraries do, or count on the model's own object.
        is_untouched = not (adapter or options.is_adaptable or (caller.operator and caller.operator.code))
        stand_in = record.open_pipeline(name, folder, settings, options) if is_untouched else None
        source = Source(name, folder, settings, options, is_from_hub, is_on_neuron, adapter_folder, unmerged, stand_in)
        task = load_task(source)
        half.leave_emulated_bf16(task.model, options)
    task.prepare(options)
    return task


def load_task(source: Source) -> Task:
    spec = spec_named(source.task)
    return spec.load(source) if spec and spec.load else load_plain(source)


def for_own_model(model: Any, settings: Settings, options: EngineOptions, *, predicts: bool) -> Task:
    """The task for what a load_fn returned; without `predicts` it only holds the model for the user's hook."""
    task = _task_for(model, None, settings, may_batch=predicts)
    task.prepare(replace(options, from_load_fn=True))
    return task


def load_plain(source: Source) -> Task:
    return _task_for(open_pipeline(source, source.task), source.task, source.settings)


def _task_for(model: Any, name: str | None, settings: Settings, *, may_batch: bool = True) -> Task:
    """`name` is None for a script's own model."""
    spec, is_ours = spec_of(model), name is not None
    task_class = spec.task_class if spec else Task
    if spec and spec.batched_class and may_batch and is_stock(model) and spec.batched_class.can_batch(model):
        task_class = spec.batched_class
    if not is_ours and task_class is not Task:
        name = canonical(model.task)
    parameters = parameters_of(model) if is_stock(model) else None
    return task_class(name, model, settings, parameters, spec.pipeline if spec else None, is_ours=is_ours)


def _require_neuron_support(task: str, folder: Path) -> None:
    if task not in (supported := sorted(name for name, spec in all_specs().items() if spec.on_neuron)):
        raise exported.neuron_refusal(f"The task {task}, which is none of {', '.join(supported)},")
    exported.require_neuron_support(task, Layout(folder).encoder_folder)


def _for_unmerged(model: Any, folder: Path, options: EngineOptions) -> EngineOptions:
    """Keep generation on torch, and its calls apart, as peft changes the model during each. An encoder is traced."""
    if exported.runs_on_neuron(folder, options):
        raise exported.neuron_refusal("An adapter that cannot be merged")
    if not model.can_generate():
        return options
    if not select.allows(options.choice, "torch") or options.choice.precision == "int8":
        raise StartupError("This adapter cannot be merged, so it needs torch. Leave out --engine and --precision.")
    return replace(options, choice=replace(options.choice, engine="torch"), sharing=Sharing.ALONE)


def open_pipeline(source: Source, task: str) -> Any:
    if source.stand_in is not None:
        return source.stand_in
    folder, settings, options = Layout(source.folder).encoder_folder, source.settings, source.options
    device = 0 if devices.uses_gpu(options) else -1
    if (loaded := source.unmerged) is not None:
        is_placed = getattr(loaded, "hf_device_map", None) or getattr(loaded, "is_quantized", False)
        parts = preprocessors_for(task, folder, settings)
        return load_pipeline(task, folder, settings, model=loaded, device=None if is_placed else device, **parts)
    if pipeline := exported.exported_pipeline(task, folder, settings, options):
        return pipeline
    if devices.needs_device_map(folder, options):
        pipeline = load_pipeline(task, folder, settings, device_map="auto")
        devices.require_all_on_gpus(pipeline.model)
        return pipeline
    return load_pipeline(task, folder, settings, on_tensorflow=select.wants_tensorflow(options.choice), device=device)


def infer_task(folder: Path, *, by_architecture_alone: bool = False, architecture_index: int = 0) -> str:
    if (folder / "model_index.json").is_file():
        return "text-to-image"
    _require_model(folder)
    config = read_settings(folder / "config.json")
    architecture = (config.get("architectures") or [""])[architecture_index]
    if is_setfit(folder) and not by_architecture_alone:
        return "text-classification"
    layout = Layout(folder)
    if layout.is_stanford and not by_architecture_alone:
        return "sentence-embeddings"
    # Nothing else in its files tells such a reranker from a model that writes.
    is_causal_ranker = architecture.endswith("ForCausalLM") and _model_card_task(folder) == "text-ranking"
    if (layout.kind == CROSS_ENCODER or is_causal_ranker) and not by_architecture_alone:
        has_labels = architecture.endswith("ForSequenceClassification") and len(config.get("id2label", [0, 1])) > 1
        return "text-classification" if has_labels else "text-ranking"
    task = _task_of(architecture)
    has_pooling = (folder / "modules.json").is_file() or has_pooling_in_graph(folder)
    if task != "text-classification" and has_pooling and not by_architecture_alone:
        return "sentence-embeddings"
    if task == "text2text-generation" and "vision_config" in config:
        return "image-text-to-text"
    if task := task or _model_card_task(folder) or next(iter(config.get("custom_pipelines", ())), None):
        return canonical(task)
    if "pretrained_cfg" in config:  # as timm saves a model, which has no head if it has no classes
        return "image-classification" if config.get("num_classes") else "image-feature-extraction"
    if architecture.endswith("Model"):
        return "image-feature-extraction" if "num_channels" in config else "feature-extraction"
    raise StartupError(
        f"The task cannot be told from the architecture in {folder / 'config.json'} ({architecture or 'none given'}). "
        "Name it with --task or HF_TASK, for example text-classification."
    )


def _task_of(architecture: str) -> str | None:
    patterns = {name: f"({spec.architectures})$" for name, spec in all_specs().items() if spec.architectures}
    starts = {name: match.start() for name, one in patterns.items() if (match := re.search(one, architecture))}
    return min(starts, key=starts.__getitem__, default=None)


def _require_model(folder: Path) -> None:
    if (folder / "config.json").is_file() or (folder / "modules.json").is_file():
        return
    found = ", ".join(sorted(entry.name for entry in folder.iterdir())[:10]) or "nothing"
    configs = [*folder.glob("*/config.json"), *folder.glob("*/adapter_config.json")]
    if configs:
        advice = f"Serve one of the models below it, such as {max(file.parent.name for file in configs)}"
    else:
        advice = "Save the model there with save_pretrained"
    raise StartupError(
        f"{folder} has no config.json (it has {found}). {advice}, "
        "or load it yourself with a load_fn in code/inference.py."
    )


def _model_card_task(folder: Path) -> str | None:
    card = folder / "README.md"
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    front_matter = re.match(r"---\n(.*?)\n---", text, re.DOTALL)
    tag = front_matter and re.search(r"^pipeline_tag:\s*[\"']?([\w-]+)", front_matter[1], re.MULTILINE)
    return tag[1] if tag else None
