"""Check each call of a torch module while a script answers, wherever the script keeps it and whenever it loaded it."""

import functools
from typing import Any

from sagemaker_hf_inference.patches.guards import training, untrained
from sagemaker_hf_inference.tasks import weights

# Steps of a script's requests that are under way. Outside them, torch belongs to whoever shares the process: a test.
steps = 0


def guard(torch: Any) -> None:
    """Wrap the class itself, as a hook on a module would keep it off the engines."""
    call = torch.nn.Module.__call__
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)  # a script may pin an old torch

    @functools.wraps(call)
    def checked_call(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            return call(layer, *arguments, **keywords)
        is_incomplete = weights.is_incomplete(layer)
        if is_incomplete and weights.Incomplete.current:
            weights.Incomplete.current.called.add(layer)
        if not (steps and (is_incomplete or getattr(layer, "training", False))):
            return call(layer, *arguments, **keywords)
        run = functools.partial(training.call, layer, functools.partial(call, layer, *arguments, **keywords))
        return untrained.call(layer, run) if is_incomplete else run()

    torch.nn.Module.__call__ = checked_call
    training.note_requests(torch.nn.Module)
    _watch_state_dicts(torch.nn.Module)


def _watch_state_dicts(module_class: Any) -> None:
    load = module_class.load_state_dict

    @functools.wraps(load)
    def load_state_dict(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        report = load(layer, *arguments, **keywords)
        if report.missing_keys and report.unexpected_keys and (steps or weights.Incomplete.current):
            weights.note_misnamed(layer, report.missing_keys, report.unexpected_keys)
        return report

    module_class.load_state_dict = load_state_dict
