"""What makes any call of a model use its request's adapter, with no change to the model or to the script."""

import functools
import sys
from typing import Any

from sagemaker_hf_inference.engines.adapters import selection
from sagemaker_hf_inference.engines.adapters.selection import Selection
from sagemaker_hf_inference.patches import registry
from sagemaker_hf_inference.patches.registry import Scope, edits, wraps

_CONFIGS = "transformers.configuration_utils"
_LABELS = frozenset(["id2label", "label2id", "problem_type"])  # from the first, a config works out `num_labels`


def install() -> None:
    registry.install(adapt_layer_calls, read_own_labels, start_with_adapter, submit_with_adapter)


@edits("torch:nn.Module", guard=True, scope=Scope.ON_DEMAND)
def adapt_layer_calls(module_class: Any) -> None:
    """Gives each layer's output the changes of the request's adapter."""
    call = module_class.__call__
    is_compiling = getattr(sys.modules.get("torch.compiler"), "is_compiling", bool)

    @functools.wraps(call)
    def adapted_call(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if is_compiling() or layer._modules or (current := selection.current()) is selection.BASE:
            return call(layer, *arguments, **keywords)
        return current.run(layer, functools.partial(call, layer), *arguments, **keywords)

    module_class.__call__ = adapted_call


@wraps(f"{_CONFIGS}:PreTrainedConfig.__getattribute__", guard=True, releases=">=5", scope=Scope.ON_DEMAND)
@wraps(f"{_CONFIGS}:PretrainedConfig.__getattribute__", guard=True, releases="<5", scope=Scope.ON_DEMAND)
def read_own_labels(read: Any, config: Any, name: str) -> Any:
    """Has a model's config give the labels of the request's adapter."""
    if name in _LABELS and (adapter := selection.current().load()) and name in (own := adapter.labels_for(config)):
        return own[name]
    return read(config, name)


@wraps("threading:Thread.start", scope=Scope.ON_DEMAND)
def start_with_adapter(start: Any, thread: Any) -> None:
    """Gives a thread that a hook starts its request's adapter, for as long as that request lasts."""
    if own := _of_request():
        thread.run = functools.partial(selection.with_selection, own, thread.run)
    start(thread)


@wraps("concurrent.futures.thread:ThreadPoolExecutor.submit", scope=Scope.ON_DEMAND)
def submit_with_adapter(submit: Any, pool: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Gives the work that a hook submits to a pool of threads its request's adapter."""
    work = functools.partial(function, *arguments, **keywords)
    own = _of_request()
    with selection.selecting(None):  # as a thread that the pool starts now will serve others too
        return submit(pool, selection.with_selection, own, work)


def _of_request() -> Selection | None:
    own = selection.chosen.get()
    return own if own and (own in selection.under_way or own.members) else None
