"""Moved."""

from sagemaker_hf_inference.engines.stock import has_own_method as has_own_method
