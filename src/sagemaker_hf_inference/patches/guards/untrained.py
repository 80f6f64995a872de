"""Fail a request that would be answered from weights which the checkpoint lacked, where start-up could not know."""

import functools
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.patches.guards import caller
from sagemaker_hf_inference.tasks import weights

# These copy all of a model's outputs, whether or not they are read.
_ENGINES = tuple(f"{__name__.partition('.')[0]}.{part}." for part in ("engines", "patches.engines", "generation"))
_WITHOUT_READING = {"__get__", "__len__", "size", "dim", "is_floating_point"}
_COPIES = {"to", "cpu", "cuda", "detach", "clone", "contiguous", "float", "half", "bfloat16"}


def call(layer: Any, run: Callable[[], Any]) -> Any:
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
