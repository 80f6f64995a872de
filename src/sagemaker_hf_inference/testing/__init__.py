"""Test a script with pytest as the server runs it. What this package exports is public."""

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.testing.client import Client
from sagemaker_hf_inference.testing.responses import Response

__all__ = ["Client", "Response", "StartupError"]
