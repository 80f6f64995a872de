"""Follow what runs a worker's models. A script may leave its engine, or never call it."""

from sagemaker_hf_inference.core.messages import EngineUse, Mode, Running, Usage
from sagemaker_hf_inference.engines.substitutes import take_uses
from sagemaker_hf_inference.handler.facts import substitutes_within
from sagemaker_hf_inference.handler.loading import Loaded

_UNCALLED = EngineUse(None, None, "no request has called the model that was given one")


class RunningModels:
    def __init__(self, loaded: Loaded) -> None:
        self._engines: list[EngineUse] = []  # of the latest request that called a model
        may_go_uncalled = loaded.description.facts.engine.name and loaded.hooks.own_prediction
        self._if_uncalled = [_UNCALLED] if may_go_uncalled and substitutes_within(loaded.task.model) else []
        take_uses()  # the calls of the load

    def after_answer(self, usage: Usage, changed_mode: Mode | None, *, has_succeeded: bool) -> Running:
        """How the worker runs now that it has answered a request."""
        has_predicted = has_succeeded and "predict" in usage.seconds
        self._engines = take_uses() or self._engines or (self._if_uncalled if has_predicted else [])
        return Running(self._engines, changed_mode)
