"""Former names, until the catalogue has moved to the new ones."""

from sagemaker_hf_inference.tasks import exported

refusal, require_support = exported.neuron_refusal, exported.require_neuron_support
