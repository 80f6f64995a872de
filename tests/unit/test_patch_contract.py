"""Only patches/ changes another library: its modules, its classes, or the methods of its objects."""

import ast
import re
from pathlib import Path

import pytest

import sagemaker_hf_inference

PACKAGE = Path(sagemaker_hf_inference.__file__).parent
# What is there for a program to set.
SETTINGS = re.compile(r"os\.environ\b|sys\.(path|path_hooks|stdout|stderr|argv)\b|linecache\.cache|torch\.backends\.")
# These change no library.
ALLOWED = {
    ("handler/script.py", "sys.modules.[]"): "the script itself",
    ("tasks/caller.py", "sys.modules[__name__].__class__"): "gives that module of ours a property",
    ("handler/isolation.py", "sys.modules.[]"): "the script's modules",
    ("core/libraries.py", "sys.modules.[]"): "keeps OpenVINO's telemetry from being imported, in every process",
    ("generation/resolve.py", "seq.generate"): "a field of our own Sequence",
}
# Whatever is assigned to one of these replaces a method.
METHODS = re.compile(r"__(call|class|init)__|_?forward|generate|(pre|post)process|from_pretrained|apply_chat_template")
GIVES_MODULE_OR_CLASS = re.compile(r"sys\.modules\b|(importlib\.)?import_module\(|type\([^,]*\)|.*\.__class__$")


def foreign_changes(source):
    """What a file's code assigns to, or deletes, that is another library's."""
    nodes = list(ast.walk(ast.parse(source)))
    foreign = {name for node in nodes for name in imported_by(node)}
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    found = []
    for scope in (node for node in nodes if isinstance(node, ast.Module | ast.FunctionDef)):
        inside = list(ast.walk(scope))
        if isinstance(scope, ast.Module):
            inside = [one for top in scope.body if not hasattr(top, "name") for one in ast.walk(top)]
        local = {node.arg for node in inside if isinstance(node, ast.arg)}
        names, callables = foreign - local, functions - local
        for node in inside:  # which may be given other names
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
                given = {one.id for one in targets_of(node) if isinstance(one, ast.Name)}
                names = names | given if is_foreign(node.value, names) else names - given
                callables = callables - given
        for owner, name, value in (change for node in inside for change in changes_by(node)):
            target = f"{ast.unparse(owner)}.{name}"
            is_function = isinstance(value, ast.Lambda) or getattr(value, "id", None) in callables
            is_method = (is_function or METHODS.fullmatch(name)) and ast.unparse(owner) != "self" and name != "[]"
            if (is_method or is_foreign(owner, names)) and not SETTINGS.match(target):
                found.append(target)
    return sorted(set(found))


def imported_by(node):
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return []
    theirs = (one for one in node.names if not getattr(node, "module", one.name).startswith(PACKAGE.name))
    return [one.asname or one.name.partition(".")[0] for one in theirs]


def is_foreign(node, names):
    """Whether an expression is a library's module or class, or something in one. A call gives an object of ours."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "vars") and node.args:
        return is_foreign(node.args[0], names)
    if GIVES_MODULE_OR_CLASS.match(ast.unparse(node)):
        return True
    if isinstance(node, ast.Attribute | ast.Subscript):
        return is_foreign(node.value, names)
    return isinstance(node, ast.Name) and node.id in names


def targets_of(node):
    targets = node.targets if hasattr(node, "targets") else [node.target]
    return [one for target in targets for one in getattr(target, "elts", [target])]


def changes_by(node):
    """The owner, the name and the new value of whatever a statement or a call changes."""
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Delete):
        for target in targets_of(node):
            if isinstance(target, ast.Attribute):
                yield target.value, target.attr, getattr(node, "value", None)
            elif isinstance(target, ast.Subscript):
                is_namespace = re.match(r"vars\(|.*__dict__$", ast.unparse(target.value))
                yield target.value, name_in(target.slice) if is_namespace else "[]", getattr(node, "value", None)
    elif isinstance(node, ast.Call):
        called = ast.unparse(node.func)
        if re.search(r"\b(setattr|delattr|__setattr__|patch\.object)$", called) and len(node.args) > 1:
            yield node.args[0], name_in(node.args[1]), node.args[-1]
        elif re.search(r"(^sys\.modules|^vars\(.*\)|\.__dict__)\.(update|setdefault|pop)$", called):
            yield node.func.value, "[]", None


def name_in(node):
    return str(getattr(node, "value", "?")) if isinstance(node, ast.Constant) else "?"


def test_nothing_outside_patches_changes_another_library():
    found = []
    for file in PACKAGE.rglob("*.py"):
        if not (name := file.relative_to(PACKAGE).as_posix()).startswith("patches/"):
            changes = foreign_changes(file.read_text(encoding="utf-8"))
            found += [(name, one) for one in changes if (name, one) not in ALLOWED]
    assert found == [], "Use the library's public interface, or declare a patch in patches/."


@pytest.mark.parametrize(
    "code",
    [
        "torch.jit.is_tracing = always",
        "Image.MAX_IMAGE_PIXELS += 1",
        "del torch.nn.Module.train",
        "setattr(torch, name, 1)",
        "kind = torch.nn.Module; kind.limit = 1",
        "module = sys.modules.get('a'); setattr(module, name, 1)",
        "module = sys.modules[type(model).__module__]; vars(module)['read'] = 1",
        "importlib.import_module('a').limit = 1",
        "type(model).limit = 1",
        "sys.modules['ts'] = model",
        "model.forward = Wrapper(model)",
        "self.model.detect_language = lambda: 1",
        "model.encode = change",
        "vars(torch).update(limit=1)",
    ],
)
def test_each_kind_of_change_is_found(code):
    assert len(foreign_changes(f"import sys, torch\nfrom PIL import Image\ndef change(self, model):\n    {code}")) == 1


@pytest.mark.parametrize(
    "code",
    [
        "options = torch.Options(); options.threads = 1",
        "model.config.limit = 1",
        "self.forward = change",
        "os.environ[a] = b",
    ],
)
def test_setting_an_objects_options_is_no_patch(code):
    assert foreign_changes(f"import os, torch\ndef change(self, model):\n    {code}") == []
