"""Put the transformers models inside a user's own object on an engine."""

import logging
from typing import Any

from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends.torch import half_dtype
from sagemaker_hf_inference.engines.errors import UnusualModelError
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.patching.discovery import encoders_within, is_encoder, models_within

logger = logging.getLogger(__name__)


def accelerate_within(holder: Any, options: EngineOptions) -> None:
    """Give each model in `holder` the chosen engine and precision. A choice that none can take stops start-up."""
    choice, models = options.choice, models_within(holder)
    encoders = [] if select.is_plain_torch(choice) else list(encoders_within(holder, options))
    for model, samples in encoders:
        try:
            select.choose_engine(model, samples, options)
        except UnusualModelError as error:
            if not choice.may_fall_back:
                raise
            logger.warning("%s takes other inputs than usual, so it stays on torch: %s", type(model).__name__, error)
    others = [model for model in models if not (encoders and is_encoder(model))]
    on_gpu = [model for model in others if model.device.type != "cpu"]
    if not encoders:
        select.entry_for(select.Kind.OTHER_TORCH, choice, on_cpu=not on_gpu)
    if choice.precision == "fp32":
        for model in others:
            model.float()
    elif choice.precision == "half" and on_gpu:
        logger.warning("Only encoders are checked against the original; this model is cast to half without a check")
        for model in on_gpu:
            model.to(half_dtype(on_cpu=False))
