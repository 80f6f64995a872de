"""The models that a script has, wherever it keeps them, and what runs each."""

import ast
import gc
import inspect
import re
import sys
import time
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
from sagemaker_hf_inference.engines.discovery import find_within, models_within, modules_within
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.parts import encoders_of
from sagemaker_hf_inference.engines.substitutes import engines_within, on_original
from sagemaker_hf_inference.generation.loading import generators_within
from sagemaker_hf_inference.patches.engines import made
from sagemaker_hf_inference.patches.engines.acceleration import (
    accelerate_within,
    may_gain,
    reason_for,
    reasons,
    remove_stale_engines,
)

_LOADS_MODEL = re.compile(
    r"(?!ORT|OV|TF|Neuron)(AutoModel|AutoPeft|PeftModel|\w+Model$|\w+For[A-Z])(?<!BaseModel)"
    r"|(pipeline|SentenceTransformer|CrossEncoder|SparseEncoder)$"
)


class ScriptModels:
    """It holds them weakly, since a script may drop any."""

    def __init__(self, own_model: Any, modules: list[ModuleType], load_hook: str | None) -> None:
        """Find those that the script has made by the end of its load. `own_model` is what its load_fn returned."""
        self.postponed: list[weakref.ref[Any]] = []  # those that start-up has had no time for
        self._holders = [own_model, *map(vars, modules)]
        self._known: list[weakref.ref[Any]] = []
        self.add(models_within(self._holders))
        if self.add(one() for one in made.take()):
            gc.collect()  # which is off during start-up, so the script may have dropped those
        self.may_load_later = any(_names_a_model(module, load_hook) for module in modules)
        self.is_awaited = self.may_load_later and not self.models

    @property
    def models(self) -> list[Any]:
        """The outermost ones, in the order in which they were found."""
        alive = [model for one in self._known if (model := one()) is not None]
        parts = {id(part) for model in alive for child in model.children() for part in child.modules()}
        return [model for model in alive if id(model) not in parts]

    @property
    def holder(self) -> list[Any]:
        """The models, beside the tokenizers and whatever else the script is seen to keep."""
        return [*self.models, *self._holders]

    def add(self, models: Iterable[Any]) -> list[Any]:
        """Gives those that are new, and no part of another. A part is noted too, as it may outlive the whole."""
        known = {id(model): model for one in self._known if (model := one()) is not None}
        given = {id(model): model for model in models if model is not None and id(model) not in known}
        self._known = list(map(weakref.ref, (known | given).values()))
        return [model for model in self.models if id(model) in given]

    def out_of_sight(self) -> list[Any]:
        """The models that no search of the script's variables finds."""
        in_sight = set(map(id, modules_within(self._holders)))
        return [model for model in self.models if id(model) not in in_sight]

    def pipelines_of(self, model: Any) -> list[Any]:
        pipelines = sys.modules.get("transformers.pipelines.base")
        found = find_within(self._holders, pipelines.Pipeline) if pipelines else []
        return [one for one in found if one.model is model]

    def accelerate(self, models: list[Any], options: EngineOptions, until: float) -> None:
        """Give some of the models their engines. Past `until`, those that work without get them while it serves."""
        for model in models:
            if time.monotonic() < until or options.choice.is_named or options.batches_hooks:
                accelerate(self.holder, options, only=[model])
            elif may_gain(model, options) and not substitutes_within(model):
                reasons[model] = "its engine is compiled once requests come"
                self.postponed.append(weakref.ref(model))

    def encoders(self, models: list[Any], options: EngineOptions) -> list[tuple[Any, Samples]]:
        """What engines would run of some of the models, each with rows to check it on."""
        parts = (one for model in models for one in encoders_of(model, options_for_found(options)))
        checked = ((one, one.samples(self.holder, options)) for one in parts)
        return [(one.source(samples, options), samples) for one, samples in checked]

    def listing(self, options: EngineOptions) -> list[FoundModel]:
        return [self.describe(model, options) for model in self.models]

    @staticmethod
    def describe(model: Any, options: EngineOptions) -> FoundModel:
        kind, source = type(model).__name__, getattr(model, "name_or_path", "")
        uses = dict.fromkeys(fallback_of(one) or use_of(one) for one in substitutes_within(model))
        return FoundModel(
            f"{kind} from {source}" if source else kind, list(uses) or [on_original(model, reason_for(model, options))]
        )


def accelerate(holder: Any, options: EngineOptions, only: list[Any] | None = None) -> None:
    """Give the script's models in `holder`, or `only` some of them, their engines and generators."""
    if select.patches_models(options):
        remove_stale_engines(only or holder)
        select.cast_models(holder, options)
        accelerate_within(holder, options, only=only)


def options_for_found(options: EngineOptions) -> EngineOptions:
    """For the models that only the script's own code calls, which our batches therefore never reach."""
    sharing = Sharing.OVERLAPPED if options.batches_hooks else Sharing.ALONE
    return replace(options, in_script=True, from_load_fn=True, sharing=sharing)


def substitutes_within(holder: Any) -> list[Any]:
    """The engines and generators that stand in for the models in `holder`."""
    return [*engines_within(holder), *generators_within(holder)]


def fallback_of(substitute: Any) -> EngineUse | None:
    with evaluating(substitute.model):  # a script may call `eval` only in its predict_fn
        change = substitute.change()
    return substitute.on_original(change) if change else None


def use_of(substitute: Any) -> EngineUse:
    engine = getattr(substitute, "preferred", substitute)
    return EngineUse(engine.name, engine.precision)


def _names_a_model(module: ModuleType, load_hook: str | None) -> bool:
    """Whether a module's code, outside the hook that has run already, uses a name by which models are loaded."""
    with suppress(OSError, TypeError, SyntaxError):
        source = inspect.getsource(module)
        statements = ast.parse(source).body if "transformers" in source or "peft" in source else []
        nodes = (node for one in statements if getattr(one, "name", "") != load_hook for node in ast.walk(one))
        return any(_LOADS_MODEL.match(getattr(node, "id", "") or getattr(node, "attr", "")) for node in nodes)
    return False
