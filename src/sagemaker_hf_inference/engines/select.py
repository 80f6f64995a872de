"""Choose the engine for a model, from what was asked for and what works."""

import logging
from collections.abc import Sequence
from typing import Any

from sagemaker_hf_inference import hardware
from sagemaker_hf_inference.engines.backends.eager import eager_engine
from sagemaker_hf_inference.engines.backends.sessions import RUNTIMES
from sagemaker_hf_inference.engines.backends.torch import is_torch
from sagemaker_hf_inference.engines.base import Arrays, Engine
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile.compiler import compiled_engine
from sagemaker_hf_inference.engines.compile.half import halved_engine
from sagemaker_hf_inference.engines.errors import CompileError
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.patching import adapter
from sagemaker_hf_inference.errors import MissingExtraError, StartupError

logger = logging.getLogger(__name__)


def choose_engine(model: Any, samples: Samples, options: EngineOptions) -> Engine:
    """The fastest engine that keeps the answers. A compiled one also takes the place of the model's `forward`."""
    if engine := adapter.engine_of(model) or getattr(model, "stored_engine", None):
        return engine
    if not is_torch(model):
        if options.engine not in (None, "auto", "tensorflow") or options.precision not in (None, "fp32"):
            raise StartupError("A TensorFlow model runs on tensorflow at fp32. Leave out --engine and --precision.")
        return eager_engine(model, samples.rows)
    precision = usable_precision(options.precision, on_cpu=model.device.type == "cpu")
    runtime = _runtime_for(model, options.engine, precision)
    try:
        if runtime == "torch":
            return _on_torch(model, samples.rows, options, precision)
        engine = compiled_engine(model, samples, options, runtime, precision or "fp32")
    except (CompileError, MissingExtraError, OSError) as error:
        if not options.may_fall_back:
            raise StartupError(
                f"The model cannot run on {runtime} at {precision or 'fp32'}: {str(error).rstrip('.')}. "
                "Leave out --engine and --precision, or see what works with `sagemaker-hf optimize`."
            ) from None
        logger.warning("The model runs on torch, which is slower, as compiling it for %s failed: %s", runtime, error)
        return _on_torch(model, samples.rows, options, precision)
    adapter.install(model, engine)
    return engine


def usable_precision(asked: str | None, *, on_cpu: bool) -> str | None:
    if asked == "half" and on_cpu and not hardware.has_bf16():
        logger.warning("This processor has no bf16, so --precision half runs at fp32")
        return "fp32"
    return asked


def _runtime_for(model: Any, asked: str | None, precision: str | None) -> str:
    on_cpu = model.device.type == "cpu"
    if asked in (None, "auto"):
        # Weights saved in half precision stay so, as another precision would change answers.
        stays = not on_cpu or (precision is None and str(model.dtype) != "torch.float32")
        asked = "torch" if stays else "openvino" if precision == "half" else "onnx"
    offered = {"torch": ("fp32", "half")} | {name: session.precisions for name, session in RUNTIMES.items() if on_cpu}
    if (precision or "fp32") not in offered.get(str(asked), ()):
        choices = "; ".join(f"{name} at {' or '.join(precisions)}" for name, precisions in offered.items())
        raise StartupError(
            f"A PyTorch model on a {'CPU' if on_cpu else 'GPU'} cannot run on {asked} at {precision or 'fp32'}. "
            f"Leave out --engine, or choose from: {choices}."
        )
    return str(asked)


def _on_torch(model: Any, samples: Sequence[Arrays], options: EngineOptions, precision: str | None) -> Engine:
    if precision == "half" and str(model.dtype) == "torch.float32":
        return halved_engine(model, samples, count_ties=options.samples is not None)
    return eager_engine(model.float() if precision == "fp32" else model, samples)
