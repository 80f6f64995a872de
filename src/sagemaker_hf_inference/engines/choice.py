"""Choose the engine for a model, from what was asked for and what works."""

import logging
from collections.abc import Sequence
from typing import Any

from sagemaker_hf_inference.engines import adapter
from sagemaker_hf_inference.engines.base import Arrays, Engine
from sagemaker_hf_inference.engines.child import CompileError
from sagemaker_hf_inference.engines.compiler import compiled_engine
from sagemaker_hf_inference.engines.eager import eager_engine, is_torch
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import MissingExtraError, StartupError

logger = logging.getLogger(__name__)


def choose_engine(model: Any, samples: Sequence[Arrays], options: EngineOptions) -> Engine:
    """The fastest engine that keeps the answers. A compiled one also takes the place of the model's `forward`."""
    if engine := adapter.engine_of(model):
        return engine
    if options.engine == "torch" or (options.may_fall_back and not _gains_by_compiling(model)):
        return eager_engine(model, samples)
    runtime, precision = "onnx", options.precision or "fp32"
    try:
        engine = compiled_engine(model, samples, options, runtime, precision)
    except (CompileError, MissingExtraError, OSError) as error:
        if not options.may_fall_back:
            raise StartupError(
                f"The model cannot run on {runtime} at {precision}: {error}. Leave out --engine and --precision."
            ) from None
        logger.warning("The model runs on torch, which is slower, as compiling it for %s failed: %s", runtime, error)
        return eager_engine(model, samples)
    adapter.install(model, engine)
    return engine


def _gains_by_compiling(model: Any) -> bool:
    """Weights saved in half precision stay so, as another precision would change answers."""
    return is_torch(model) and model.device.type == "cpu" and str(model.dtype) == "torch.float32"
