"""A worker's GPU. It sees no other worker's, so its own is always device 0."""

import contextlib
import logging
import warnings
from importlib.util import find_spec
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines.base import first_line
from sagemaker_hf_inference.patches.engines.discovery import models_within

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
