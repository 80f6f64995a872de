"""Put the transformers models inside a user's own object on an engine."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends import eager
from sagemaker_hf_inference.engines.backends.eager import half_dtype, is_fp32
from sagemaker_hf_inference.engines.base import UnusualModelError, first_line
from sagemaker_hf_inference.engines.discovery import (
    has_decoder,
    is_encoder,
    models_within,
    samples_for,
    writes_text,
)
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.stock import is_stock
from sagemaker_hf_inference.patches.engines import adapter
from sagemaker_hf_inference.patches.engines.generate import install_generators

logger = logging.getLogger(__name__)

_PICTURE_HEADS = ("", "ImageClassification", "ImageClassificationWithTeacher")


def accelerate_within(holder: Any, options: EngineOptions) -> None:
    """Give each model in `holder` the chosen engine and precision. A choice that none can take stops start-up."""
    if not options.choice.is_explicit:
        _accelerate_unasked(holder, options)
        for model in filter(writes_text, models_within(holder)):
            install_generators(model, holder, options)
        return
    choice, models = options.choice, models_within(holder)
    encoders = [] if select.is_plain_torch(choice) else list(filter(is_encoder, models))
    for model in encoders:
        if adapter.engine_of(model):  # from `accelerate`, which may have been given a tokenizer that `holder` lacks
            continue
        try:
            select.choose_engine(model, samples_for(model, holder, options), options)
        except UnusualModelError as error:
            if not choice.may_fall_back:
                raise
            logger.warning("%s takes other inputs than usual, so it stays on torch: %s", type(model).__name__, error)
    others = [model for model in models if not (encoders and is_encoder(model))]
    on_gpu = [model for model in others if model.device.type != "cpu"]
    writers = list(filter(writes_text, others))
    if not (encoders or writers):
        select.entry_for(select.Kind.OTHER_TORCH, choice, on_cpu=not on_gpu)
    if choice.precision == "fp32" or (choice.precision == "int8" and not encoders):
        for model in others:
            model.float()
    elif choice.precision == "half" and on_gpu:
        logger.warning("Only encoders are checked against the original; this model is cast to half without a check")
        for model in on_gpu:
            model.to(half_dtype(on_cpu=False))
    for model in writers:  # beside an encoder, the choice is meant for that
        install_generators(model, holder, replace(options, choice=Choice()) if encoders else options)
    if select.is_plain_torch(choice) and options.batches_hooks:
        _accelerate_unasked(holder, options)


def _accelerate_unasked(holder: Any, options: EngineOptions) -> None:
    """Give an engine to the encoders that can take one. The script works without, so nothing here may stop it."""
    for model in filter(_is_usual, _encoders_to_patch(holder)):
        if adapter.engine_of(model):
            continue
        is_fp32_on_cpu = model.device.type == "cpu" and is_fp32(model)
        if not (is_stock(model) or options.batches_hooks):
            logger.info("%s stays on torch, as it has hooks or layers from outside transformers", type(model).__name__)
        elif options.batches_hooks or eager.is_on_gpu(model) or is_fp32_on_cpu:
            try:
                select.choose_engine(model, samples_for(model, holder, options), options)
            except Exception as error:
                adapter.uninstall(model)
                logger.warning("%s stays on torch, which is slower: %s", type(model).__name__, first_line(error))


def _encoders_to_patch(holder: Any) -> Iterator[Any]:
    """The encoders in `holder`; for a class of the script's own, the stock ones inside it if there are any."""
    for model in models_within(holder):
        is_own_class = not type(model).__module__.startswith("transformers.") and not hasattr(model, "stored_engine")
        inner = list(_encoders_to_patch(list(model.children()))) if is_own_class else []
        yield from inner or filter(is_encoder, [model])


def _is_usual(model: Any) -> bool:
    """Whether an encoder's usual call is one that an engine can honour, so that making one is not in vain."""
    config, head = model.config, type(model).__name__.partition("For")[2]
    if config.output_attentions or config.output_hidden_states or not config.return_dict:
        return False
    if model.main_input_name == "pixel_values":  # detectors and the like take pictures of any size
        return head in _PICTURE_HEADS
    return bool(head) or not has_decoder(model)  # whose usual call returns a cache
