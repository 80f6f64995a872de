"""Fail a request that a model would answer at random, wherever the script keeps it and whenever it loaded it.

`tasks/weights.py` judges the weights that a checkpoint lacked, and `training.py` the layers in training mode.
"""

import functools
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.patches.guards import training
from sagemaker_hf_inference.patches.registry import Scope, edits, wraps
from sagemaker_hf_inference.tasks import caller, weights

# These copy all of a model's outputs, whether or not they are read.
_ENGINES = tuple(f"{__name__.partition('.')[0]}.{part}." for part in ("engines", "patches.engines", "generation"))
_WITHOUT_READING = {"__get__", "__len__", "size", "dim", "is_floating_point"}
_COPIES = {"to", "cpu", "cuda", "detach", "clone", "contiguous", "float", "half", "bfloat16"}

# Steps of a script's requests that are under way. Outside them, torch belongs to whoever shares the process: a test.
steps = 0


@wraps("transformers.modeling_utils:PreTrainedModel.from_pretrained", guard=True)
def note_missing_weights(load: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Notes the weights that a checkpoint lacks, which transformers leaves random and only logs."""
    model, report = load(*arguments, **keywords | {"output_loading_info": True})
    weights.note_loaded(model, report)
    return (model, report) if keywords.get("output_loading_info") else model


@wraps("torch:nn.Module.load_state_dict", guard=True, scope=Scope.SCRIPT)
def note_misnamed_weights(load: Any, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Notes the weights that `strict=False` skips because their saved names have another prefix."""
    report = load(layer, *arguments, **keywords)
    if report.missing_keys and report.unexpected_keys and (steps or weights.Incomplete.current):
        weights.note_misnamed(layer, report.missing_keys, report.unexpected_keys)
    return report


@edits("torch:nn.Module", guard=True, scope=Scope.SCRIPT)
def guard_layer_calls(module_class: Any) -> None:
    """Fails a call of a layer that has random weights, or is in training mode by accident.

    It wraps the class, as a hook on a module would keep that off the engines. It does so by hand, which saves a Python
    call for each layer of each forward pass.
    """
    call = module_class.__call__
    is_compiling = getattr(sys.modules.get("torch.compiler"), "is_compiling", bool)  # a script may pin an old torch

    @functools.wraps(call)
    def checked_call(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            return call(layer, *arguments, **keywords)
        is_incomplete = weights.is_incomplete(layer)
        if is_incomplete and weights.Incomplete.current:
            weights.Incomplete.current.called.add(layer)
        if not (steps and (is_incomplete or getattr(layer, "training", False))):
            return call(layer, *arguments, **keywords)
        run = functools.partial(training.call, layer, functools.partial(call, layer, *arguments, **keywords))
        return _call_incomplete(layer, run) if is_incomplete else run()

    module_class.__call__ = checked_call


def _call_incomplete(layer: Any, run: Callable[[], Any]) -> Any:
    import torch

    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # when nothing may be read
    if is_captured or not caller.current or caller.current.settings.allow_missing_weights:
        return run()
    if fault := weights.fault_in(layer):
        raise InferenceError(f"{fault} {weights.HOW_TO_ALLOW}", 500)
    outputs = run()
    if not (hasattr(layer, "pooler") and weights.has_untrained_pooler(layer)):
        return outputs
    # An encoder computes its pooler at every call, and most scripts never read the result.
    if isinstance(outputs, MutableMapping) and outputs.get("pooler_output") is not None:
        outputs["pooler_output"] = outputs["pooler_output"].as_subclass(_unreadable())
    elif isinstance(outputs, tuple) and len(outputs) > 1 and getattr(outputs[1], "ndim", 0) == 2:
        outputs = outputs[0], outputs[1].as_subclass(_unreadable()), *outputs[2:]
    return outputs


@functools.cache
def _unreadable() -> type:
    import torch

    class RandomPoolerOutput(torch.Tensor):
        """Can be moved and copied, as pipelines do with every output, but not read."""

        @classmethod
        def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            is_engines = sys._getframe(1).f_globals.get("__name__", "").startswith(_ENGINES)
            if not (is_engines or function.__name__ in _WITHOUT_READING | _COPIES):
                raise InferenceError(
                    "The script reads pooler_output, but the model was saved without a pooler, so that is random. "
                    "Pool last_hidden_state instead, or save the whole trained model with save_pretrained.",
                    500,
                )
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*arguments, **keywords or {})
            return result.as_subclass(cls) if torch.is_tensor(result) and not is_engines else result

    return RandomPoolerOutput
