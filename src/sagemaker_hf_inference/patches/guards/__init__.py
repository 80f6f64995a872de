"""Checks at transformers' entry points, where a caller's parameters end up however a script hands them on."""

from pathlib import Path

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.patches.engines import generate as adapter
from sagemaker_hf_inference.patches.guards import (
    caller,
    device,
    generate,
    layers,
    neuron,
    pipelines,
    templates,
    tokenizers,
)
from sagemaker_hf_inference.patches.registry import after_import
from sagemaker_hf_inference.tasks import weights


def install(model: LocalModel, settings: Settings, *, has_gpu: bool) -> None:
    caller.operator = caller.Operator(Path(model.script).parent if model.script else None, model.sources, settings)
    after_import("transformers.generation.utils", adapter.patch)  # first, so that a call meets its guard before it
    after_import("transformers.generation.utils", generate.guard_torch)
    after_import("transformers.generation.tf_utils", generate.guard_tensorflow)
    after_import("transformers.generation_utils", generate.guard_torch_before_4_25)
    after_import("transformers.modeling_utils", weights.watch_loading)
    after_import("transformers.pipelines.base", pipelines.guard)
    after_import("transformers.tokenization_utils_base", templates.guard_tokenizers)
    after_import("transformers.tokenization_utils_base", tokenizers.guard)
    after_import("transformers.processing_utils", templates.guard_processors)
    after_import(neuron.MODULE, neuron.guard)
    if model.script:
        after_import("torch", layers.guard)
    if has_gpu:
        after_import("torch", device.guard_torch)
        after_import("transformers.modeling_utils", device.guard_models)
