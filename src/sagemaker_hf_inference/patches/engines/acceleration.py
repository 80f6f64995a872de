"""Put engines into the transformers models in a user's own object, or in a pipeline that a task only calls."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends import eager
from sagemaker_hf_inference.engines.base import Engine, UnusualModelError, first_line
from sagemaker_hf_inference.engines.discovery import (
    has_decoder,
    is_encoder,
    models_within,
    modules_within,
    samples_for,
    writes_text,
)
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.stock import is_stock
from sagemaker_hf_inference.engines.substitutes import WatchedEngine, engine_of, installed_in
from sagemaker_hf_inference.patches.engines.generate import install_generators
from sagemaker_hf_inference.patches.registry import listed

logger = logging.getLogger(__name__)

_PICTURE_HEADS = ("", "ImageClassification", "ImageClassificationWithTeacher")


def accelerate_within(holder: Any, options: EngineOptions, but: Any = None) -> None:
    """Give the models in `holder` their engines and generators.

    An engine or a precision that was named is for every encoder, and must work. Otherwise only those get an engine
    that are sure to gain, and since the script works without, no failure stops it.
    """
    named = select.named_encoders(holder, options.choice)
    for model in named or [one for one in _encoders_in(holder) if _gains_by_engine(one, options)]:
        if engine_of(model):  # from `accelerate`, which may have been given a tokenizer that `holder` lacks
            continue
        try:
            install(model, select.choose_engine(model, samples_for(model, holder, options), options), options)
        except Exception as error:
            if named and not (isinstance(error, UnusualModelError) and options.choice.may_fall_back):
                raise
            _uninstall(model)
            logger.warning("%s stays on torch, which is slower: %s", type(model).__name__, first_line(error))
    for model in models_within(holder):
        if writes_text(model) and model is not but:
            install_generators(model, holder, options)


def install(model: Any, engine: Engine, options: EngineOptions) -> Engine:
    """Have the model's own calls run on `engine`, unless that is its forward pass already and they are not shared."""
    is_models_forward = isinstance(engine, eager.TorchEngine) or hasattr(model, "stored_engine")
    is_wanted = eager.is_torch(model) and (options.batches_hooks or not is_models_forward)
    return _replace_forward(model, engine, options) if is_wanted and not isinstance(engine, WatchedEngine) else engine


@listed("transformers:PreTrainedModel.forward")
def _replace_forward(model: Any, engine: Engine, options: EngineOptions) -> WatchedEngine:
    """Runs one encoder's usual calls on its engine, and any other call on its own `forward`."""
    from sagemaker_hf_inference.engines.watch import Watch
    from sagemaker_hf_inference.patches.engines.forward import EngineForward

    if isinstance(engine, eager.TorchEngine):  # it must not call what is about to call it
        engine = eager.TorchEngine(model, engine.signature, model.forward)
    watched = WatchedEngine(engine, model, options.batch_tokens)
    with eager.evaluating(model):  # a script may call `eval` only in its predict_fn
        model.forward = EngineForward(model, watched, in_script=options.in_script)
        watched.watch = Watch(model) if options.in_script else None
    return watched


def remove_stale_engines(holder: Any) -> None:
    """Take out the engines of models that have changed since `accelerate`, so that they can get new ones."""
    for model in modules_within(holder):
        if not engine_of(model):
            _uninstall(model)


def _uninstall(model: Any) -> None:
    if installed_in(model):
        model.forward = model.forward.original


def _encoders_in(holder: Any) -> Iterator[Any]:
    """The encoders in `holder`; for a class of the script's own, the stock ones inside it if there are any."""
    for model in models_within(holder):
        is_own_class = not type(model).__module__.startswith("transformers.") and not hasattr(model, "stored_engine")
        inner = list(_encoders_in(list(model.children()))) if is_own_class else []
        yield from inner or filter(is_encoder, [model])


def _gains_by_engine(model: Any, options: EngineOptions) -> bool:
    is_shared_torch = select.is_plain_torch(options.choice) and options.batches_hooks
    if (options.choice.is_named and not is_shared_torch) or not _is_usual(model):
        return False
    if options.batches_hooks:  # then even torch gains, by shared calls
        return True
    if not is_stock(model):
        logger.info("%s stays on torch, as it has hooks or layers from outside transformers", type(model).__name__)
        return False
    return eager.is_on_gpu(model) or (model.device.type == "cpu" and eager.is_fp32(model))


def _is_usual(model: Any) -> bool:
    """Whether an encoder's usual call is one that an engine can honour, so that making one is not in vain."""
    config, head = model.config, type(model).__name__.partition("For")[2]
    if config.output_attentions or config.output_hidden_states or not config.return_dict:
        return False
    if model.main_input_name == "pixel_values":  # detectors and the like take pictures of any size
        return head in _PICTURE_HEADS
    return bool(head) or not has_decoder(model)  # whose usual call returns a cache


@listed("torch.jit:is_tracing")
@contextmanager
def as_if_traced() -> Iterator[None]:
    """Has transformers leave out its shortcuts that read a mask's values, while a CUDA graph is captured."""
    import torch

    is_tracing = torch.jit.is_tracing
    torch.jit.is_tracing = lambda: True
    try:
        yield
    finally:
        torch.jit.is_tracing = is_tracing
