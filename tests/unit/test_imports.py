"""No modules import each other in a circle, not even inside a function or for types alone."""

import ast
import graphlib
from pathlib import Path

import pytest

import sagemaker_hf_inference

PACKAGE = Path(sagemaker_hf_inference.__file__).parent


def require_no_circle(sources):
    """`sources` has each module's text, by its dotted name."""
    graph = {}
    for name, source in sources.items():
        imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
        members = [(node.module, f"{node.module}.{alias.name}") for node in imports for alias in node.names]
        graph[name] = {member if member in sources else module for module, member in members}
    graphlib.TopologicalSorter(graph).prepare()


def test_our_modules_have_no_circle():
    paths = {path: path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py")}
    sources = {".".join(name.parts).removesuffix(".__init__"): path.read_text() for path, name in paths.items()}
    assert len(sources) > 100
    require_no_circle(sources)


def test_a_circle_through_a_function_is_found():
    with pytest.raises(graphlib.CycleError):
        require_no_circle({"p.a": "from p import b", "p.b": "def late():\n    from p.a import x"})
