"""Put the transformers models inside a user's own object on an engine."""

import logging
from typing import Any

from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.patching.discovery import encoders_within, is_encoder, models_within
from sagemaker_hf_inference.engines.select import choose_engine
from sagemaker_hf_inference.errors import StartupError

logger = logging.getLogger(__name__)


def accelerate_within(holder: Any, options: EngineOptions) -> None:
    """Asked for by name, an engine or precision that nothing in `holder` can take stops start-up."""
    engines = [choose_engine(model, samples, options) for model, samples in encoders_within(holder, options)]
    others = [model for model in models_within(holder) if not is_encoder(model)]
    on_gpu = [model for model in others if model.device.type != "cpu"]
    for model in others if options.precision == "fp32" else []:
        model.float()
    if options.precision == "half" and on_gpu:
        import torch

        logger.warning("Only encoders are checked against the original; this model is cast to half without a check")
        for model in on_gpu:
            model.to(torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16)
    elif not engines and (options.engine not in (None, "auto", "torch") or options.precision not in (None, "fp32")):
        raise StartupError(
            "--engine and --precision need a PyTorch encoder for text or images, and this model has none: "
            "generation and speech run as they were saved. Leave both out."
        )
