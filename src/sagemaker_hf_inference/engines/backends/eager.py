"""The model's own forward pass as an engine: the fallback, and the original that other engines are checked against."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from sagemaker_hf_inference.engines.backends.tensorflow import TensorFlowEngine
from sagemaker_hf_inference.engines.backends.torch import TorchEngine, is_torch
from sagemaker_hf_inference.engines.base import Arrays, Engine, length_of, signature_for, stack
from sagemaker_hf_inference.engines.checking.probing import is_refusal, probe
from sagemaker_hf_inference.engines.errors import UnusualModelError, first_line


def eager_engine(model: Any, samples: Sequence[Arrays]) -> Engine:
    """The model as an engine, with a signature found by running it. Raises UnusualModelError if that fails."""
    short = min(samples, key=length_of)
    accepted = inspect.signature(model.forward if is_torch(model) else model.call).parameters
    inputs = [name for name in short if name in accepted] or list(short)
    signature = signature_for(inputs, [], model.config)
    engine = TorchEngine(model, signature) if is_torch(model) else TensorFlowEngine(model, signature)
    try:
        outputs = engine.forward(stack([short], signature))
    except Exception as error:
        if not is_refusal(error):
            raise
        raise UnusualModelError(first_line(error)) from error
    if not isinstance(outputs, Mapping):
        raise UnusualModelError(f"{type(model).__name__} returns a {type(outputs).__name__}, not named outputs")
    signature.output_class = f"{type(outputs).__module__}:{type(outputs).__qualname__}"
    signature.outputs = [name for name, value in outputs.items() if getattr(value, "ndim", 0) and len(value) == 1]
    others = outputs.keys() - {*signature.outputs, "past_key_values"}
    signature.is_complete = not others and all("float" in str(outputs[name].dtype) for name in signature.outputs)
    probe(engine, samples)
    return engine
