"""Refuse dropout and batch statistics that nobody asked for. A torch module trains until its `.eval()` is called.

Start-up stops if no code that runs later could switch the mode, and the layer lies on the way of every call. A script
that leaves doubt starts, and the requests that reach such a layer fail.
"""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any
from weakref import WeakSet

from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.engines.discovery import find_within
from sagemaker_hf_inference.patches.registry import Scope, wraps
from sagemaker_hf_inference.tasks import caller

# These call `train` only to pass a call on, or to put back the mode that they found.
_LIBRARIES = ("torch", "transformers", "peft", "sentence_transformers", __name__.partition(".")[0])
_SETS_MODE = (".training = True", ".training=True")
_MAY_SWITCH = {"eval", "train", "predict", "evaluate"}  # a Trainer's last two call the first
_MAY_BE_SKIPPED = (ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.While, ast.Try, ast.Lambda, ast.FunctionDef)

_asked: WeakSet[Any] = WeakSet()


@wraps("torch:nn.Module.train", guard=True, scope=Scope.SCRIPT)
def note_train(train: Any, layer: Any, /, mode: bool = True) -> Any:
    """Notes the modules whose `.train()` a script calls, as for Monte Carlo dropout, so that those may train."""
    if mode:
        callers = (one for one in _frames() if not (one.f_code.co_name.endswith("train") and _is_library(one)))
        if not _is_library(next(callers)):
            _asked.update(layer.modules())
    return train(layer, mode)


def call(layer: Any, run: Callable[[], Any]) -> Any:
    """Run a module, unless it trains by accident and that changes its output."""
    import torch

    # The parts of these are not called through Python.
    is_opaque = isinstance(layer, torch.jit.ScriptModule) or hasattr(layer, "_orig_mod")
    if not (is_opaque or _reads_mode(layer.__class__)) or not _trains_by_accident(layer):
        return run()
    parts = list(layer.modules())
    for part in parts if is_opaque else [layer]:
        if _keeps_statistics(part) and _trains_by_accident(part):  # before the call, which would change them
            raise InferenceError(_refusal(_name_in_call(part)), 500)
    # Whatever the kind of layer, dropout and its like show by drawing random numbers.
    before = _random_state(torch)
    outputs = run()
    has_drawn = not all(map(torch.equal, before, _random_state(torch)))
    if has_drawn and layer.training and not any(part in _asked for part in parts) and not _only_samples(layer):
        raise InferenceError(_refusal(_name_in_call(layer)), 500)
    return outputs


def _only_samples(layer: Any) -> bool:
    """Whether a TorchScript module draws its random numbers in any mode, as a decoder that samples does."""
    graph = str(getattr(layer, "inlined_graph", ""))
    return bool(graph) and '"training"' not in graph and "aten::dropout" not in graph


def _trains_by_accident(layer: Any) -> bool:
    if not getattr(layer, "training", False) or layer in _asked:
        return False
    return not (caller.operator and any(map(caller.operator.names, _SETS_MODE)))


def _depends_on_mode(layer: Any) -> bool:
    """Whether one of torch's own layers answers otherwise in training mode."""
    from torch import nn

    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return bool(layer.p)
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return bool(layer.dropout) and getattr(layer, "num_layers", 2) > 1
    return isinstance(layer, nn.RReLU) or (_keeps_statistics(layer) and _reads_mode(layer.__class__))


def in_training(holder: Any) -> list[str]:
    """The names of the layers in `holder` that are in training mode, asked for or not, and answer otherwise for it."""
    parts = ((root, part) for root in _modules_in(holder) for part in root.modules())
    return [_name_of(part, root) for root, part in parts if getattr(part, "training", False) and _depends_on_mode(part)]


def _modules_in(holder: Any) -> list[Any]:
    """The outermost torch modules."""
    nn = sys.modules.get("torch.nn")
    return find_within(holder, nn.Module) if nn else []


def _name_of(layer: Any, root: Any) -> str:
    """Such as "Classifier.dropout (Dropout)"."""
    path = next(name for name, part in root.named_modules() if part is layer)
    kind, root_kind = (getattr(one, "original_name", type(one).__name__) for one in (layer, root))  # TorchScript's
    return f"{root_kind}.{path} ({kind})" if path else kind


def _refusal(names: str) -> str:
    return (
        f"{names} is in training mode, so the same request would get different answers. Call .eval() on the whole "
        "model after loading it. If that mode is meant, as for Monte Carlo dropout, call .train() instead."
    )


def _name_in_call(layer: Any) -> str:
    """A module's name within the outermost of the modules whose calls have led to it."""
    callers = [frame.f_locals["layer"] for frame in _frames() if frame.f_code is call.__code__]
    return _name_of(layer, next(one for one in reversed(callers) if any(part is layer for part in one.modules())))


def _keeps_statistics(layer: Any) -> bool:
    return getattr(layer, "running_mean", None) is not None


@functools.cache
def _reads_mode(layer_class: type) -> bool:
    own = (kind for kind in layer_class.__mro__ if kind.__module__ != "torch.nn.modules.module")
    methods = (inspect.unwrap(one) for kind in own for one in vars(kind).values() if inspect.isfunction(one))
    return any("training" in one.__code__.co_names for one in methods if inspect.isfunction(one))


def _random_state(torch: Any) -> list[Any]:
    is_on_gpu = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if is_on_gpu else [])]


def _frames() -> Iterator[FrameType]:
    """The stack, from the caller of this module's functions, or of their wrappers, outwards."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is call.__code__ or frame.f_globals.get("__name__") not in (__name__, wraps.__module__):
            yield frame
        frame = frame.f_back


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def require_eval(loaded: Any, modules: list[ModuleType], load_hook: str | None) -> None:
    """Check the models in what the script loaded, and in those of its `modules`' globals that it goes on to use."""
    kept = [(name, value) for module in modules for name, value in vars(module).items()]
    if not in_training([loaded, [value for _, value in kept]]):
        return
    later = [node for module in modules for node in _run_later(module, load_hook)]
    attributes = [node for node in later if isinstance(node, ast.Attribute)]
    if _MAY_SWITCH & {node.attr for node in attributes}:
        return
    names = {node.id for node in later if isinstance(node, ast.Name)}
    reached = {node.attr for node in attributes if not _is_on_self(node)}
    own = {module.__name__ for module in modules}
    for root in _modules_in([loaded, [value for name, value in kept if name in names | reached]]):
        for layer in _always_called(root) if _is_called_whole(root, reached, own) else ():
            if _depends_on_mode(layer) and _trains_by_accident(layer):
                raise StartupError(_refusal(_name_of(layer, root)))


def _run_later(module: ModuleType, load_hook: str | None) -> Iterator[ast.AST]:
    """The code of a module's functions, less those that only run at start-up."""
    pending = [_tree_of(module)]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "") not in (load_hook, "__init__"):
            yield from ast.walk(node)
        else:
            pending += ast.iter_child_nodes(node)


def _is_called_whole(root: Any, reached: set[str], own: set[str]) -> bool:
    """Whether a model is used through its `forward`, since the script names none of its parts or other methods."""
    from torch import nn

    package = type(root).__module__
    if not (package in own or package.startswith(("torch.nn.", "transformers."))):  # which may call `eval` itself
        return False
    members = (name for name in reached if not hasattr(nn.Module, name))
    return not any(name in root._modules or callable(getattr(type(root), name, None)) for name in members)


def _always_called(layer: Any) -> Iterator[Any]:
    """The parts that each call of a module reaches, and theirs."""
    from torch import nn

    is_list = type(layer) in (nn.Sequential, nn.ModuleList)
    names = set() if is_list else _always_used(type(layer).forward)
    for name, part in layer.named_children():
        if is_list or name in names:
            yield part
            yield from _always_called(part)


def _always_used(method: Any) -> set[str]:
    """The attributes of `self` that a method calls or loops over, outside any condition and before any return."""
    names = set()
    for statement in (one for function in _tree_of(method).body for one in getattr(function, "body", ())):
        pending = [statement]
        while pending:
            if not isinstance(node := pending.pop(), _MAY_BE_SKIPPED):
                used = getattr(node, "func", None) or getattr(node, "iter", None)
                names |= {used.attr} if isinstance(used, ast.Attribute) and _is_on_self(used) else set()
                pending += ast.iter_child_nodes(node)
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            break
    return names


def _is_on_self(node: ast.Attribute) -> bool:
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def _tree_of(code: Any) -> Any:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError):  # it has no source, or one that does not stand alone
        return ast.parse("")
