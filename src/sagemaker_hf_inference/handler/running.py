"""Follow what runs a worker's models. A script may leave its engine, or never call it."""

from typing import Any

from sagemaker_hf_inference.core.messages import EngineUse, Mode, Running, Usage
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.discovery import models_within
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.substitutes import take_uses
from sagemaker_hf_inference.handler.found import substitutes_within
from sagemaker_hf_inference.handler.loading import Loaded

_UNCALLED = EngineUse(None, None, "no request has called the model that was given one")


class RunningModels:
    def __init__(self, loaded: Loaded) -> None:
        self._engines: list[EngineUse] = []  # of the latest request that called a model
        may_go_uncalled = loaded.description.facts.engine.name and loaded.hooks.own_prediction
        substitutes = substitutes_within([loaded.task.model, *loaded.found.models])
        self._if_uncalled = [_UNCALLED] if may_go_uncalled and substitutes else []
        self._task, self._found = loaded.task, loaded.found
        take_uses()  # the calls of the load

    def for_optimize(self, options: EngineOptions) -> tuple[list[tuple[Any, Samples]], Any]:
        """The encoders that engines would run, each with rows to check it on, and something that holds all models."""
        task, found = self._task, self._found
        is_tasks = task.is_ours or task.batches or not found.models
        covered = models_within(task.model) if is_tasks else []
        others = found.encoders([one for one in found.models if one not in covered], options)
        return [*(task.encoders(options) if is_tasks else ()), *others], [task.model, *found.holder]

    def after_answer(self, usage: Usage, changed_mode: Mode | None, *, has_succeeded: bool) -> Running:
        """How the worker runs now that it has answered a request."""
        has_predicted = has_succeeded and "predict" in usage.seconds
        self._engines = take_uses() or self._engines or (self._if_uncalled if has_predicted else [])
        return Running(self._engines, changed_mode)
