"""Moved."""

from sagemaker_hf_inference.engines.substitutes import report_change as report_change
from sagemaker_hf_inference.engines.substitutes import this_thread as this_thread
