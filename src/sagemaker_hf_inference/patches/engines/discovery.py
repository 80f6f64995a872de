"""Moved."""

from sagemaker_hf_inference.engines.discovery import encoders_within as encoders_within
from sagemaker_hf_inference.engines.discovery import find_within as find_within
from sagemaker_hf_inference.engines.discovery import is_encoder as is_encoder
from sagemaker_hf_inference.engines.discovery import models_within as models_within
from sagemaker_hf_inference.engines.discovery import modules_within as modules_within
from sagemaker_hf_inference.engines.discovery import preprocessor_for as preprocessor_for
from sagemaker_hf_inference.engines.discovery import samples_for as samples_for
from sagemaker_hf_inference.engines.discovery import tokenizers_within as tokenizers_within
from sagemaker_hf_inference.engines.discovery import without_own_samples as without_own_samples
from sagemaker_hf_inference.engines.discovery import writes_text as writes_text
