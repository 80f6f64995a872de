"""The one place that installs a worker's patches. Importing it declares them all."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.patches import adapters, media, registry
from sagemaker_hf_inference.patches.engines import generate as generators  # noqa: F401
from sagemaker_hf_inference.patches.guards import device, generate, inputs, layers, neuron  # noqa: F401
from sagemaker_hf_inference.patches.registry import Scope
from sagemaker_hf_inference.patches.transformers4 import loaders, older_releases, pipelines, results, tokenizers  # noqa: F401
from sagemaker_hf_inference.tasks import caller


def install(model: LocalModel, settings: Settings, *, has_gpu: bool) -> None:
    """Call it before the script is imported, and `registry.require_guards` once the model has loaded."""
    caller.operator = caller.Operator(Path(model.script).parent if model.script else None, model.sources, settings)
    media.allow_pixels(settings.max_image_pixels)
    scopes = {Scope.ALWAYS: True, Scope.SCRIPT: model.script, Scope.GPU: has_gpu}
    registry.install(*(scope for scope, is_wanted in scopes.items() if is_wanted))
    if settings.expect_adapters:
        adapters.install()


def guard_default_model(model: object) -> None:
    """Install what only a model that we have loaded needs, as no script stands between it and a caller."""
    if any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__):
        registry.install(inputs.keep_texts_as_texts)


@registry.listed("sys:modules")
def provide_module(name: str, module: ModuleType) -> None:
    """Lets scripts import the modules of AWS's toolkit, MMS and TorchServe, which are not installed."""
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        if parent not in sys.modules:
            provide_module(parent, importlib.util.module_from_spec(ModuleSpec(parent, None, is_package=True)))
        setattr(sys.modules[parent], child, module)


@registry.edits("torch", scope=Scope.GPU)
def leave_out_cudnn_attention(torch: Any) -> None:
    """Switches cuDNN's attention off, which plans anew for each shape, and so for most batches and generated tokens."""
    torch.backends.cuda.enable_cudnn_sdp(False)


@registry.wraps("torch:multinomial", scope=Scope.ON_DEMAND)
def note_sampling(original: Any, *arguments: Any, **keywords: Any) -> Any:
    """Tells `check` when a script's own loop draws tokens at random."""
    if caller.current:
        caller.current.usage.has_sampled = True
    return original(*arguments, **keywords)
