"""Serve Hugging Face models on Amazon SageMaker. What this module exports is the public Python interface."""

from sagemaker_hf_inference import libraries as _libraries
from sagemaker_hf_inference.errors import InferenceError

__all__ = ["InferenceError"]

_libraries.switch_off_telemetry()
