"""Tell from a script's code what its prediction takes from the default model. Any doubt counts as a use of all."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from enum import IntEnum
from types import FunctionType
from typing import Any

from sagemaker_hf_inference.handler.hooks import Hooks

# With these a function can read a variable that it does not name.
_REFLECTION = {"locals", "vars", "eval", "exec", "f_locals", "_getframe", "currentframe", "getargvalues", "breakpoint"}
_MAX_CALLS = 8  # through which an argument is followed


class Use(IntEnum):
    NOTHING = 0
    TOKENIZER = 1
    MODEL = 2


def use_of_default(hooks: Hooks) -> Use:
    if hooks.load:
        return Use.NOTHING
    hook = hooks.own_prediction
    return _use_in(hook.function, 0 if hooks.transform else 1, _MAX_CALLS) if hook else Use.MODEL


def _use_in(function: Any, place: int, calls: int) -> Use:
    """What a function takes from its argument at `place`. Decorators and helpers that are given it are read too."""
    if not (calls and isinstance(function, FunctionType) and (tree := _definition_of(function))):
        return Use.MODEL
    named, rest = [*tree.args.posonlyargs, *tree.args.args], tree.args.vararg
    if (parameter := named[place] if place < len(named) else rest) is None:
        return Use.MODEL
    parents = {child: node for node in _body_of(tree) for child in ast.iter_child_nodes(node)}
    if _REFLECTION & {getattr(node, "id", None) or getattr(node, "attr", None) for node in parents}:
        return Use.MODEL

    def use_at(name: ast.Name) -> Use:
        if not isinstance(name.ctx, ast.Load) and not isinstance(parents[name], ast.AugAssign):
            return Use.NOTHING
        given: ast.AST = name
        if parameter is rest:
            if not isinstance(given := parents[name], ast.Starred):
                return Use.MODEL
        elif getattr(parents[name], "attr", None) == "tokenizer":
            return Use.TOKENIZER
        if not isinstance(call := parents[given], ast.Call) or given not in call.args:
            return Use.MODEL
        before = call.args[: call.args.index(given)]
        if any(isinstance(one, ast.Starred) for one in before):
            return Use.MODEL
        place_there = len(before) + (place - len(named) if parameter is rest else 0)
        return _use_in(_fixed_value(call.func, function, tree), place_there, calls - 1)

    uses = (use_at(node) for node in parents if isinstance(node, ast.Name) and node.id == parameter.arg)
    return max(uses, default=Use.NOTHING)


def _definition_of(function: FunctionType) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """By its code, since the function itself would lead to the one that it wraps."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    is_it = isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef) and tree.name == function.__code__.co_name
    return tree if is_it else None  # type: ignore[return-value]


def _body_of(tree: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[ast.AST]:
    return (node for statement in tree.body for node in ast.walk(statement))


def _fixed_value(called: ast.expr, function: FunctionType, tree: ast.FunctionDef | ast.AsyncFunctionDef) -> Any:
    """What a name in a function stands for, if that is settled: no code of its file binds the name anew."""
    code = function.__code__
    if not isinstance(called, ast.Name) or called.id in (*code.co_varnames, *code.co_cellvars):
        return None
    if any(isinstance(node, ast.Lambda | ast.FunctionDef | ast.comprehension) for node in _body_of(tree)):
        return None  # whose own variable it may be
    try:
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
        if any(isinstance(node, ast.Global | ast.Nonlocal) and called.id in node.names for node in nodes):
            return None
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        return cells[called.id].cell_contents if called.id in cells else function.__globals__.get(called.id)
    except (OSError, SyntaxError, ValueError):
        return None
