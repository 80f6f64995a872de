"""Put engines into the transformers models in a user's own object, or in a pipeline that a task only calls."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends import eager
from sagemaker_hf_inference.engines.base import Engine, UnusualModelError, first_line
from sagemaker_hf_inference.engines.discovery import models_within, modules_within
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.parts import NOT_STOCK, Encoder, encoders_of, writers_of
from sagemaker_hf_inference.engines.stock import is_stock
from sagemaker_hf_inference.engines.substitutes import WatchedEngine, engine_of, installed_in
from sagemaker_hf_inference.generation.generate import ATTRIBUTE as GENERATORS
from sagemaker_hf_inference.patches.engines.generate import install_generators
from sagemaker_hf_inference.patches.registry import listed
from sagemaker_hf_inference.tasks import caller, weights

logger = logging.getLogger(__name__)

reasons: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # why a model has no engine, where it does not show on it


def accelerate_within(holder: Any, options: EngineOptions, but: Any = None, only: list[Any] | None = None) -> None:
    """Give the models in `holder`, or `only` some of them, their engines and generators.

    An engine or a precision that was named is for every encoder, and must work. Otherwise only those get an engine
    that are sure to gain, and since the script works without, no failure stops it.
    """
    is_named = bool(select.named_encoders(holder, options.choice))
    for model in models_within(holder) if only is None else only:
        for encoder in encoders_of(model, options):
            if (is_named or not encoder.obstacle(options)) and not engine_of(encoder.layer):  # as from `accelerate`
                _accelerate(encoder, holder, options, is_named=is_named)
        for writer in writers_of(model):
            if writer is not but and not _lacks_weights(writer):
                install_generators(writer, holder, options)


def may_gain(model: Any, options: EngineOptions) -> bool:
    """Whether `accelerate_within` would try anything, or has something to refuse."""
    if select.is_plain_torch(options.choice) and not options.batches_hooks:
        return options.choice.precision is not None
    is_asked = options.choice.is_named or bool(writers_of(model))
    return is_asked or not all(one.obstacle(options) for one in encoders_of(model, options))


@listed("transformers:PreTrainedModel.forward")
def refuse_calls(model: Any, message: str) -> None:
    """Fails the calls of a model that a script has loaded in a request, where start-up would have stopped."""

    def forward(*arguments: Any, **keywords: Any) -> None:
        raise InferenceError(message, 500)

    forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]
    reasons[model] = f"it is refused ({message.rstrip('.')})"
    for part in [model, *models_within(list(model.children()))]:
        part.forward = forward


def _lacks_weights(model: Any) -> bool:
    """Whether a guard must see its layers called, as some are random."""
    is_allowed = caller.operator and caller.operator.settings.allow_missing_weights
    return not is_allowed and any(weights.is_incomplete(part) and weights.fault_in(part) for part in model.modules())


def _accelerate(encoder: Encoder, holder: Any, options: EngineOptions, *, is_named: bool) -> None:
    layer = encoder.layer
    if _lacks_weights(layer):
        reasons[layer] = "it lacks weights"
        return
    try:
        install(layer, encoder.engine(holder, options), options)
    except Exception as error:
        if is_named and not (isinstance(error, UnusualModelError) and options.choice.may_fall_back):
            raise
        _uninstall(layer)
        reasons[layer] = f"it failed on its engine ({first_line(error)})"
        logger.warning("%s stays on torch, which is slower: %s", type(layer).__name__, first_line(error))


def reason_for(model: Any, options: EngineOptions) -> str:
    """Why a model has neither an engine nor a generator."""
    encoders, writers = encoders_of(model, options), writers_of(model)
    if known := next(filter(None, map(reasons.get, [model, *(one.layer for one in encoders)])), None):
        return known
    if options.choice.engine == "torch" or not select.patches_models(options):
        return f"the engine that was chosen is {options.choice.engine}"
    if writers:
        return "no engine could convert it" if is_stock(writers[0], with_peft=True) else NOT_STOCK
    if not encoders:
        return "no engine takes this kind of model"
    return next(filter(None, (one.obstacle(options) for one in encoders)), "compiling it failed; the log says why")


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


def remove_substitutes(model: Any) -> None:
    for part in model.modules():
        _uninstall(part)
        vars(part).pop(GENERATORS, None)


def _uninstall(model: Any) -> None:
    if installed_in(model):
        model.forward = model.forward.original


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
