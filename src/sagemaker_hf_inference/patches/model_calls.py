"""Wrap `__call__` of every transformers model. Wrappers stack, the last one outermost."""

import functools
from collections.abc import Callable
from typing import Any


def wrap_model_calls(module: Any, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(model, run, arguments, keywords)` take the calls of the models in `transformers.modeling_utils`."""
    base = module.PreTrainedModel
    earlier = vars(base).get("__call__")

    def call(model: Any, *arguments: Any, **keywords: Any) -> Any:
        # torch's own is looked up each time, as its tracers replace it while they work.
        run = functools.partial(earlier, model) if earlier else super(base, model).__call__
        return wrapper(model, run, arguments, keywords)

    base.__call__ = call
