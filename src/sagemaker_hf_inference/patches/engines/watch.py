"""Tell whether a PyTorch model still computes what it did: the same layers, code, options and weights, and no hooks."""

import inspect
import operator
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch.nn.modules import module as torch_modules

from sagemaker_hf_inference.patches.engines.code import OUR_PACKAGE, functions_of, package_of
from sagemaker_hf_inference.patches.engines.weights import Fingerprint

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
# Checksumming more than this many bytes, before this many calls in a row, costs more than an engine gains.
_MAX_READ_BYTES, _MAX_READS = 4_000_000, 10


class Watch:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooks = _hook_tables(model)
        tensors = [*model.parameters(), *model.buffers()]
        fingerprints = map(Fingerprint.of, tensors)
        self._weights = [(tensor, one, one.checksum) for tensor, one in zip(tensors, fingerprints, strict=True)]
        self._costly_reads = 0
        self._code = [(owner, operator.attrgetter("__name__", *names)) for owner, names in functions_of(model) if names]
        self._note_structure()

    def change(self) -> str | None:
        """What is different now, if anything. A change that has been undone is none."""
        if _has_foreign_hook(self._hooks):
            return "it has a hook"
        if not self._has_same_structure():
            return "a layer, an adapter or an option has changed"
        if self._costly_reads >= _MAX_READS:
            return "its weights keep being written or exposed to NumPy"
        read, is_same = 0, True
        for tensor, fingerprint, checksum in self._weights:
            if not fingerprint.is_fresh(tensor):
                fingerprint.refresh(tensor)
                read += tensor.nbytes
            if not (is_same := fingerprint.checksum == checksum):
                break
        self._costly_reads = self._costly_reads + 1 if read > _MAX_READ_BYTES else 0
        return None if is_same else "its weights have changed"

    def accept_own_changes(self) -> None:
        """Take the model's state as unchanged after its own forward pass, which may set attributes on it."""
        if not self._has_same_structure():
            self._note_structure()
        for tensor, fingerprint, _ in self._weights:
            if not (tensor.is_cpu or fingerprint.is_fresh(tensor)):  # GPU kernels may ask to write what they only read
                fingerprint.mark(tensor)

    def _note_structure(self) -> None:
        self._modules = list(self._model.modules())
        configs = {id(config): config for one in self._modules if (config := vars(one).get("config")) is not None}
        self._views = [view for module in self._modules for view in _views_of(module)]
        self._views += [getattr(config, "__dict__", {}).values() for config in configs.values()]
        self._values = self._current_values()

    def _current_values(self) -> list[Any]:
        functions = chain.from_iterable(read(owner) for owner, read in self._code)
        return [*chain.from_iterable(self._views), *map(type, self._modules), *functions]

    def _has_same_structure(self) -> bool:
        values = self._current_values()
        if len(values) != len(self._values):
            return False
        if all(map(operator.is_, values, self._values)):
            return True
        if is_same := all(map(_is_same, values, self._values)):
            self._note_structure()  # an equal list has taken an old one's place, and must be watched from now on
        return is_same


def has_hooks(model: Any) -> bool:
    return _has_foreign_hook(_hook_tables(model))


def _hook_tables(model: Any) -> list[dict[int, Any]]:
    for_all_modules = [getattr(torch_modules, f"_global{name}") for name in _HOOKS]
    return [*for_all_modules, *(getattr(module, name) for module in model.modules() for name in _HOOKS)]


def _has_foreign_hook(tables: list[dict[int, Any]]) -> bool:
    # transformers leaves hooks of its own behind once it has been asked for hidden states.
    hooks = (hook for table in filter(None, tables) for hook in table.values())
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _views_of(module: Any) -> Iterator[Any]:
    """Live views of a module's attributes and of the containers among them, where adapters keep which is active."""
    yield vars(module).values()
    for name, value in vars(module).items():
        if name not in _BOOKKEEPING and isinstance(value, dict | list | set):
            yield value.values() if isinstance(value, dict) else value


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is type(other) is list and len(one) == len(other):
        return all(map(_is_same, one, other))
    if inspect.isfunction(one) and package_of(one) == OUR_PACKAGE:  # our patches keep a model's answers
        return True
    return one is other or (type(one) is type(other) and isinstance(one, int | float | str) and one == other)
