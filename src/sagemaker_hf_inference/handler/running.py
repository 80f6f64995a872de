"""Follow what runs a worker's models. A script may leave its engine, or never call it."""

import logging
from collections.abc import Callable
from typing import Any

from sagemaker_hf_inference.core.messages import EngineUse, FoundModel, Mode, Running, Usage
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.discovery import models_within
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.substitutes import take_uses
from sagemaker_hf_inference.handler.found import substitutes_within
from sagemaker_hf_inference.handler.loading import Loaded

logger = logging.getLogger(__name__)

_UNCALLED = EngineUse(None, None, "no request has called the model that was given one")
_NOT_KEPT = EngineUse("torch", None, "the script loads a model for each request")


class RunningModels:
    def __init__(self, loaded: Loaded, on_new_engine: Callable[[], None]) -> None:
        self._engines: list[EngineUse] = []  # of the latest request that called a model
        may_go_uncalled = loaded.description.facts.engine.name and loaded.hooks.own_prediction
        substitutes = substitutes_within([loaded.task.model, *loaded.found.models])
        self._if_uncalled = [_UNCALLED] if may_go_uncalled and substitutes else []
        self._task, self._found, self._later = loaded.task, loaded.found, loaded.later
        self._listing: list[FoundModel] | None = None
        self._version, self._has_warned = self._later.version, False
        self._on_new_engine = on_new_engine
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
        uses = take_uses()
        try:
            self._later.advance(usage.spans["predict"][0] if has_predicted else 0)
            if self._version != self._later.version:
                self._follow_changes()
        except Exception:  # the script's own objects may do anything, and its answers do not depend on this
            logger.exception("Preparing a model that the script has loaded failed")
        self._engines = uses or self._engines or (self._if_uncalled if has_predicted else [])
        return Running(self._engines, changed_mode, self._listing)

    def settle(self, run_samples: Callable[[], object]) -> None:
        """For a command: have a script load the models that it loads in requests, and wait for their engines."""
        if self._found.may_load_later or self._found.postponed:
            run_samples()
            self._later.settle()
            self._follow_changes()

    def _follow_changes(self) -> None:
        take_uses()  # by the check of a new engine
        self._version, self._listing = self._later.version, self._later.listing()
        if any(map(substitutes_within, self._found.models)):
            self._on_new_engine()
        uses = [use for model in self._listing for use in model.engines]
        self._engines = list(dict.fromkeys(uses)) or [_NOT_KEPT]
        if not uses and not self._has_warned:
            self._has_warned = True
            logger.warning("A model that is loaded for each request gets no engine or precision. Load it in load_fn")
