"""Put engines into the transformers models in a user's own object, or in a pipeline that a task only calls."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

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
_NOT_STOCK = "it has hooks or layers from outside transformers"

reasons: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # why a model has no engine, where it does not show on it


def accelerate_within(holder: Any, options: EngineOptions, but: Any = None, only: list[Any] | None = None) -> None:
    """Give the models in `holder`, or `only` some of them, their engines and generators.

    An engine or a precision that was named is for every encoder, and must work. Otherwise only those get an engine
    that are sure to gain, and since the script works without, no failure stops it.
    """
    is_named = bool(select.named_encoders(holder, options.choice))
    for model in models_within(holder) if only is None else only:
        for encoder in encoders_of(model, options):
            if (is_named or not _obstacle(encoder, options)) and not engine_of(encoder):  # as from `accelerate`
                _accelerate(encoder, holder, options, is_named=is_named)
        if writes_text(model) and model is not but:
            install_generators(model, holder, options)


def _accelerate(model: Any, holder: Any, options: EngineOptions, *, is_named: bool) -> None:
    try:
        install(model, select.choose_engine(model, samples_for(model, holder, options), options), options)
    except Exception as error:
        if is_named and not (isinstance(error, UnusualModelError) and options.choice.may_fall_back):
            raise
        _uninstall(model)
        reasons[model] = f"it failed on its engine ({first_line(error)})"
        logger.warning("%s stays on torch, which is slower: %s", type(model).__name__, first_line(error))


def reason_for(model: Any, options: EngineOptions) -> str:
    """Why a model has neither an engine nor a generator."""
    encoders = encoders_of(model, options)
    if known := next(filter(None, map(reasons.get, [model, *encoders])), None):
        return known
    if options.choice.engine == "torch" or not select.patches_models(options):
        return f"the engine that was chosen is {options.choice.engine}"
    if writes_text(model):
        return "no engine converts it" if is_stock(model) else _NOT_STOCK
    if not encoders:
        return "no engine takes this kind of model"
    return next(filter(None, (_obstacle(one, options) for one in encoders)), "compiling it failed; the log says why")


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


def encoders_of(model: Any, options: EngineOptions) -> list[Any]:
    """What an engine runs of a model. A script's own class stays on torch around the encoders that it holds."""
    choice = options.choice
    is_library = type(model).__module__.startswith("transformers.") or hasattr(model, "stored_engine")
    is_cast = choice.precision == "half" and (choice.engine == "torch" or eager.is_on_gpu(model))  # so all of it
    is_whole = is_library or is_cast or (choice.is_named and not options.from_load_fn)
    parts = [] if is_whole else models_within(list(model.children()))
    return [one for part in parts for one in encoders_of(part, options)] or list(filter(is_encoder, [model]))


def _obstacle(model: Any, options: EngineOptions) -> str | None:
    """Why an encoder would not gain by an engine that nobody has asked for."""
    is_shared_torch = select.is_plain_torch(options.choice) and options.batches_hooks
    if options.choice.is_named and not is_shared_torch:
        return "the engine and precision that were chosen are not for it"
    if not _is_usual(model):
        return "its usual call has other inputs or outputs than an engine"
    if options.batches_hooks:  # then even torch gains, by shared calls
        return None
    if not is_stock(model):
        return _NOT_STOCK
    if not (eager.is_on_gpu(model) or (model.device.type == "cpu" and eager.is_fp32(model))):
        return "its weights are neither on a GPU nor in fp32"
    return None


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
