"""Put an engine inside a torch model, and find it there again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.base import Engine
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.substitutes import WatchedEngine, installed_in
from sagemaker_hf_inference.engines.substitutes import engine_of as engine_of
from sagemaker_hf_inference.engines.substitutes import engines_within as engines_within
from sagemaker_hf_inference.patches.registry import listed


def install(model: Any, engine: Engine, options: EngineOptions) -> WatchedEngine:
    from sagemaker_hf_inference.engines.watch import Watch
    from sagemaker_hf_inference.patches.engines.forward import EngineForward

    if isinstance(engine, TorchEngine):  # it must not call what is about to call it
        engine = TorchEngine(model, engine.signature, model.forward)
    guarded = WatchedEngine(engine, model, options.batch_tokens)
    model.forward = EngineForward(model, guarded, in_script=options.in_script)
    guarded.watch = Watch(model) if options.in_script else None
    return guarded


def uninstall(model: Any) -> None:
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
