"""Serve Hugging Face models on Amazon SageMaker. What this module exports is the public Python interface."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any, TypeVar

from sagemaker_hf_inference.core import libraries as _libraries
from sagemaker_hf_inference.core.errors import AwsError, InferenceError

if TYPE_CHECKING:
    from sagemaker_hf_inference import testing
    from sagemaker_hf_inference.aws.endpoints.rollout import delete, deploy
    from sagemaker_hf_inference.tools.scoring.scorer import Scorer

__all__ = ["AwsError", "InferenceError", "Scorer", "accelerate", "delete", "deploy", "testing"]

_Model = TypeVar("_Model")
_LATER = {"delete": "aws.endpoints.rollout", "deploy": "aws.endpoints.rollout", "Scorer": "tools.scoring.scorer"}

_libraries.switch_off_telemetry()


def accelerate(model: _Model) -> _Model:
    """Run the encoders in `model` on the server's engine and precision, once checked, and return `model` itself.

    It may be a transformers model, a pipeline, a SentenceTransformer, or any tuple, dict or object that holds them.
    The server finds a script's models without this. It is for a model that a request loads and must have its engine at
    once, for naming a model's tokenizer, and for use outside the server.
    """
    from sagemaker_hf_inference.handler import acceleration

    acceleration.accelerate(model)
    return model


def __getattr__(name: str) -> Any:
    """Give the larger parts on first use, so that a script imports neither boto3 nor the server."""
    if name == "testing":
        return _import_module(f"{__name__}.testing")
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_LATER[name]}"), name)
