"""Moved."""

from sagemaker_hf_inference.engines.substitutes import Substitute as Substitute
