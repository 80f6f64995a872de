"""A worker's GPU."""

import logging
from importlib.util import find_spec
from typing import Any

from sagemaker_hf_inference.engines.patching.discovery import models_within

logger = logging.getLogger(__name__)


def make_current(gpu: int) -> bool:
    """Make "cuda" in a script mean this worker's own device, and say whether the framework can use it."""
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            torch.cuda.set_device(gpu)
            return True
    elif find_spec("tensorflow"):
        import tensorflow

        if devices := tensorflow.config.list_physical_devices("GPU"):
            tensorflow.config.set_visible_devices(devices[gpu], "GPU")
            tensorflow.config.experimental.set_memory_growth(devices[gpu], True)
            return False  # it places models by itself, and its pipelines take no index among hidden devices
    else:
        return False
    logger.warning(
        "There is a GPU, but the installed framework cannot use it. Install a CUDA build that fits the driver"
    )
    return False


def warn_if_unused(holder: Any, gpu: int) -> None:
    models = models_within(holder)
    if models and all(model.device.type == "cpu" for model in models):
        logger.warning('GPU %d is idle: the model is on the CPU. In load_fn, move it with .to("cuda")', gpu)
