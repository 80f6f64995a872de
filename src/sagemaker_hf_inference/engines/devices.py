"""A worker's GPUs: whether they work, and whether a model needs one or all. Its first is always device 0."""

import contextlib
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.base import first_line
from sagemaker_hf_inference.engines.discovery import models_within
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.files import gpu_bytes

logger = logging.getLogger(__name__)

_ADVICE = "The host's driver must fit the CUDA build: on SageMaker, InferenceAmiVersion chooses the driver"


def is_usable(*, may_fall_back: bool) -> bool:
    """Start the installed framework on the GPU. If that fails, start-up stops unless the CPU will do."""
    fault = _torch_fault() if find_spec("torch") else _tensorflow_fault() if find_spec("tensorflow") else None
    if fault and not may_fall_back:
        raise StartupError(
            f"There is a GPU, but we cannot use it: {fault.rstrip('.')}. {_ADVICE}. "
            "To serve on the CPU instead, set SAGEMAKER_HF_CPU_FALLBACK=true.",
            500,
        )
    if fault:
        logger.warning("There is a GPU, but we cannot use it, so the model runs on the CPU: %s. %s", fault, _ADVICE)
    return not fault


def uses_gpu(options: EngineOptions) -> bool:
    return options.has_gpu and not select.wants_cpu(options.choice)


def needs_device_map(folder: Path, options: EngineOptions) -> bool:
    """Whether a model is too large for one GPU, so that its layers go on all of this worker's."""
    if not uses_gpu(options) or select.wants_tensorflow(options.choice) or not find_spec("torch"):
        return False
    import torch

    count = torch.cuda.device_count()
    memory = torch.cuda.get_device_properties(0).total_memory
    if is_too_large := count > 1 and gpu_bytes(folder, options.choice.precision) > memory:
        logger.info("The model is too large for one GPU, and is spread over %d", count)
    return is_too_large


def require_all_on_gpus(model: Any) -> None:
    """Refuse a device map with layers left over, which the libraries would run a hundred times slower."""
    device_map = getattr(model, "hf_device_map", None) or {"": model.device}
    if any(str(device) in ("cpu", "disk") for device in device_map.values()):
        raise StartupError(
            "The model does not fit in this worker's GPUs together. Use fewer workers, a larger instance, or a model "
            "that is saved in half precision or quantized.",
            507,
        )


def warn_if_unused(holder: Any, subject: str, advice: str) -> None:
    models = models_within(holder)
    if models and all(model.device.type == "cpu" for model in models):
        logger.warning("%s idle: the model is on the CPU. In load_fn, %s", subject, advice)


def _torch_fault() -> str | None:
    """Why torch cannot use the GPU. Only running a kernel shows that a build has none for this model of GPU."""
    import torch

    with warnings.catch_warnings(record=True) as caught:  # which is how torch tells of a driver that is too old
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        return str(caught[0].message) if caught else f"torch {torch.__version__} finds no CUDA device"
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        return first_line(error)
    return None


def _tensorflow_fault() -> str | None:
    import tensorflow

    if not (devices := tensorflow.config.list_physical_devices("GPU")):
        return "TensorFlow finds no CUDA device"
    with contextlib.suppress(RuntimeError):  # the script has started TensorFlow, with settings of its own
        for device in devices:
            tensorflow.config.experimental.set_memory_growth(device, True)
    return None
