"""Where a default task's model is loaded: the CPU, the worker's GPU, or all its GPUs if one is too small."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.files import gpu_bytes

logger = logging.getLogger(__name__)


def uses_gpu(options: EngineOptions) -> bool:
    return options.has_gpu and not select.wants_cpu(options.choice)


def must_spread(folder: Path, options: EngineOptions) -> bool:
    if not uses_gpu(options) or select.wants_tensorflow(options.choice) or not find_spec("torch"):
        return False
    import torch

    count = torch.cuda.device_count()
    memory = torch.cuda.get_device_properties(0).total_memory
    if is_too_large := count > 1 and gpu_bytes(folder, options.choice.precision) > memory:
        logger.info("The model is too large for one GPU, and is spread over %d", count)
    return is_too_large


def require_all_on_gpus(model: Any) -> None:
    """Refuse a spread model with parts left over, which the libraries would run a hundred times slower."""
    device_map = getattr(model, "hf_device_map", None) or {"": model.device}
    if any(str(device) in ("cpu", "disk") for device in device_map.values()):
        raise StartupError(
            "The model does not fit in this worker's GPUs together. Use fewer workers, a larger instance, or a model "
            "that is saved in half precision or quantized.",
            507,
        )
