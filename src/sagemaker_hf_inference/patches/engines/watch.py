"""Moved."""

from sagemaker_hf_inference.engines.watch import Watch as Watch
