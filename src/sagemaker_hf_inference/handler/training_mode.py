"""Stop start-up for a script that will plainly answer in training mode.

It is plain if no code that runs later could switch the mode, and the layer lies on the way of every call. A script that
leaves doubt starts, and `guards/training.py` then fails the requests that reach such a layer.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.patches.guards import training

_MAY_SWITCH = {"eval", "train", "predict", "evaluate"}  # a Trainer's last two call the first
_MAY_BE_SKIPPED = (ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.While, ast.Try, ast.Lambda, ast.FunctionDef)


def require_eval(loaded: Any, modules: list[ModuleType], load_hook: str | None) -> None:
    """Check the models in what the script loaded, and in those of its `modules`' globals that it goes on to use."""
    kept = [(name, value) for module in modules for name, value in vars(module).items()]
    if not training.in_training([loaded, [value for _, value in kept]]):
        return
    later = [node for module in modules for node in _run_later(module, load_hook)]
    attributes = [node for node in later if isinstance(node, ast.Attribute)]
    if _MAY_SWITCH & {node.attr for node in attributes}:
        return
    names = {node.id for node in later if isinstance(node, ast.Name)}
    reached = {node.attr for node in attributes if not _is_on_self(node)}
    own = {module.__name__ for module in modules}
    for root in training.modules_in([loaded, [value for name, value in kept if name in names | reached]]):
        for layer in _always_called(root) if _is_called_whole(root, reached, own) else ():
            if training.depends_on_mode(layer) and training.trains_by_accident(layer):
                raise StartupError(training.refusal(training.name_of(layer, root)))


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
