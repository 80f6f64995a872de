"""Serve Hugging Face models on Amazon SageMaker. What this module exports is the public Python interface."""

from typing import TypeVar

from sagemaker_hf_inference import libraries as _libraries
from sagemaker_hf_inference.errors import InferenceError

__all__ = ["InferenceError", "accelerate"]

_Model = TypeVar("_Model")

_libraries.switch_off_telemetry()


def accelerate(model: _Model) -> _Model:
    """Run the encoders in `model` on the server's engine and precision, once checked, and return `model` itself.

    It may be a transformers model, a pipeline, a SentenceTransformer, or any tuple, dict or object that holds them.
    """
    from sagemaker_hf_inference.handler import speed

    speed.accelerate(model)
    return model
