"""The models that a script has, wherever it keeps them, and what runs each."""

import ast
import gc
import inspect
import logging
import re
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.core.messages import EngineUse, FoundModel, Sharing
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends.eager import evaluating
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.discovery import models_within, samples_for
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.substitutes import engines_within, on_original
from sagemaker_hf_inference.generation.loading import generators_within
from sagemaker_hf_inference.patches.engines import made
from sagemaker_hf_inference.patches.engines.acceleration import (
    accelerate_within,
    encoders_of,
    reason_for,
    remove_stale_engines,
)

logger = logging.getLogger(__name__)

_LOADS_MODEL = re.compile(
    r"(?!ORT|OV|TF|Neuron)(AutoModel|AutoPeft|PeftModel|\w+Model$|\w+For[A-Z])(?<!BaseModel)"
    r"|(pipeline|SentenceTransformer|CrossEncoder|SparseEncoder)$"
)


class ScriptModels:
    """It holds them weakly, since a script may drop any."""

    def __init__(self, own_model: Any, modules: list[ModuleType], load_hook: str | None) -> None:
        """Find those that the script has made by the end of its load. `own_model` is what its load_fn returned."""
        self._holders = [own_model, *map(vars, modules)]
        self._known: list[weakref.ref[Any]] = []
        self.add(models_within(self._holders))
        if self.add(one() for one in made.take()):
            gc.collect()  # which is off during start-up, so the script may have dropped those
        self.is_awaited = not self.models and any(_names_a_model(module, load_hook) for module in modules)

    @property
    def models(self) -> list[Any]:
        """The outermost ones, in the order in which they were found."""
        alive = [model for one in self._known if (model := one()) is not None]
        parts = {id(part) for model in alive for child in model.children() for part in child.modules()}
        return [model for model in alive if id(model) not in parts]

    def add(self, models: Iterable[Any]) -> bool:
        """Whether any is new, and no part of one that is known."""
        self._known = [one for one in self._known if one() is not None]
        seen = {id(part) for model in self.models for part in model.modules()}
        new = {id(model): model for model in models if model is not None and id(model) not in seen}
        self._known += map(weakref.ref, new.values())
        return bool(new)

    @property
    def holder(self) -> list[Any]:
        """The models, beside the tokenizers and whatever else the script is seen to keep."""
        return [*self.models, *self._holders]

    def accelerate(self, models: list[Any], options: EngineOptions) -> None:
        """Give some of the models their engines and generators."""
        if models and select.patches_models(options):
            remove_stale_engines(models)
            select.cast_models(self.holder, options.choice)
            accelerate_within(self.holder, options, only=models)

    def encoders(self, models: list[Any], options: EngineOptions) -> list[tuple[Any, Samples]]:
        """What engines would run of some of the models, each with rows to check it on."""
        parts = (one for model in models for one in encoders_of(model, options_for_found(options)))
        return [(one, samples_for(one, self.holder, options)) for one in parts]

    def listing(self, options: EngineOptions) -> list[FoundModel]:
        return [FoundModel(_name_of(model), uses_of(model, options)) for model in self.models]


def options_for_found(options: EngineOptions) -> EngineOptions:
    """For the models that only the script's own code calls, which our batches therefore never reach."""
    sharing = Sharing.OVERLAPPED if options.batches_hooks else Sharing.ALONE
    return replace(options, in_script=True, from_load_fn=True, sharing=sharing)


def substitutes_within(holder: Any) -> list[Any]:
    """The engines and generators that stand in for the models in `holder`."""
    return [*engines_within(holder), *generators_within(holder)]


def uses_of(model: Any, options: EngineOptions) -> list[EngineUse]:
    """What runs a model, or each of its parts that has an engine."""
    uses = [fallback_of(one) or use_of(one) for one in substitutes_within(model)]
    return list(dict.fromkeys(uses)) or [on_original(model, reason_for(model, options))]


def fallback_of(substitute: Any) -> EngineUse | None:
    with evaluating(substitute.model):  # a script may call `eval` only in its predict_fn
        change = substitute.change()
    return substitute.on_original(change) if change else None


def use_of(substitute: Any) -> EngineUse:
    engine = getattr(substitute, "preferred", substitute)
    return EngineUse(engine.name, engine.precision)


def _name_of(model: Any) -> str:
    source = getattr(model, "name_or_path", "")
    return f"{type(model).__name__} from {source}" if source else type(model).__name__


def _names_a_model(module: ModuleType, load_hook: str | None) -> bool:
    """Whether a module's code, outside the hook that has run already, uses a name by which models are loaded."""
    with suppress(OSError, TypeError, SyntaxError):
        statements = ast.parse(inspect.getsource(module)).body
        nodes = (node for one in statements if getattr(one, "name", "") != load_hook for node in ast.walk(one))
        return any(_LOADS_MODEL.match(getattr(node, "id", "") or getattr(node, "attr", "")) for node in nodes)
    return False
