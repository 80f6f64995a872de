"""Put an engine inside a torch model, and find it there again."""

from typing import Any

from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.base import Engine
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.patches.engines.discovery import modules_within
from sagemaker_hf_inference.patches.engines.guarded import GuardedEngine


def engine_of(model: Any) -> GuardedEngine | None:
    """The engine that runs the model's usual calls, if it has one and is still the model that this was made for."""
    engine = _installed_in(model)
    return engine if engine and engine.is_current() else None


def engines_within(holder: Any) -> list[GuardedEngine]:
    """The engines that have been put into the models in `holder`, or into their parts."""
    return list(filter(None, map(_installed_in, modules_within(holder))))


def install(model: Any, engine: Engine, options: EngineOptions) -> GuardedEngine:
    from sagemaker_hf_inference.patches.engines.forward import EngineForward
    from sagemaker_hf_inference.patches.engines.watch import Watch

    if isinstance(engine, TorchEngine):  # it must not call what is about to call it
        engine = TorchEngine(model, engine.signature, model.forward)
    guarded = GuardedEngine(engine, model, options.batch_tokens)
    model.forward = EngineForward(model, guarded, in_script=options.in_script)
    guarded.watch = Watch(model) if options.in_script else None
    return guarded


def uninstall(model: Any) -> None:
    if _installed_in(model):
        model.forward = model.forward.original


def _installed_in(model: Any) -> GuardedEngine | None:
    engine = getattr(getattr(model, "forward", None), "engine", None)
    return engine if isinstance(engine, GuardedEngine) else None
