"""Former names, until the catalogue has moved to the new ones."""

from sagemaker_hf_inference.engines import devices

uses_gpu, must_spread, require_all_on_gpus = devices.uses_gpu, devices.needs_device_map, devices.require_all_on_gpus
