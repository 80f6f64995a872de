"""Moved."""

from sagemaker_hf_inference.engines.stock import can_overlap as can_overlap
from sagemaker_hf_inference.engines.stock import is_stock as is_stock
