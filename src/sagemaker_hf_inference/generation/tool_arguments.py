"""The arguments of a tool call, from the ways in which models write them: JSON, Python, Gemma's own, and XML."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from sagemaker_hf_inference.core.generation import as_list
from sagemaker_hf_inference.generation.reader import MismatchError

GEMMA_QUOTES = ('<|"|>', "<escape>")

_GEMMA_PART = re.compile(r'(<\|"\|>|<escape>)(.*?)\1|(?<=[{,])\s*([^\s:{}\[\],<][^:{}\[\],<]*):', re.DOTALL)
_JSON_NAMES = {"true": True, "false": False, "null": None}


def from_json(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise MismatchError

    try:
        return json.loads(text, strict=False, parse_constant=refuse)
    except (ValueError, RecursionError):
        raise MismatchError from None


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
    except (ValueError, TypeError, RecursionError):
        raise MismatchError from None


def from_gemma(text: str) -> Any:
    """Gemma's strings have quotes of their own, and its keys none."""

    def as_json(part: re.Match[str]) -> str:
        return json.dumps(part[2]) if part[1] else json.dumps(part[3].strip().strip('"')) + ":"

    return from_json(_GEMMA_PART.sub(as_json, text))


def from_python(arguments: str) -> dict[str, Any]:
    """The values in "(a=1, b=[true])". Nothing is run."""

    class JsonNames(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            return ast.Constant(_JSON_NAMES[node.id])

    try:
        call: Any = ast.parse(f"f{arguments}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):  # as "(a=1)+(2)" is not
            raise MismatchError
        values: Any = {one.arg: ast.literal_eval(JsonNames().visit(one.value)) for one in call.keywords}
    except (SyntaxError, ValueError, TypeError, KeyError, OverflowError, RecursionError, MemoryError):
        raise MismatchError from None
    if call.args or None in values:
        raise MismatchError
    return values


def from_xml(text: str, schema: dict[str, Any], key: str) -> Any:
    """An argument in XML, where only the function's schema tells 5 from "5"."""
    properties = schema.get("properties")
    types = set(_types(properties.get(key) if isinstance(properties, dict) else None, schema, set()))
    if "string" in types or not types:
        return None if "null" in types and text in ("null", "None") else text
    for read in (from_json, _python_value):
        try:
            return read(text)
        except MismatchError:
            continue
    return text


def _python_value(text: str) -> Any:
    value, *others = from_python(f"(value={text})").values()
    if others:
        raise MismatchError
    return value


def _types(schema: Any, root: dict[str, Any], seen: set[int]) -> Iterator[str]:
    """The JSON types that a schema allows, as far as it names them."""
    if not isinstance(schema, dict) or id(schema) in seen or len(seen) > 100:
        return
    seen.add(id(schema))
    yield from (name for name in as_list(schema.get("type")) if isinstance(name, str))
    yield from (
        "string" if isinstance(one, str) else "other" for one in as_list(schema.get("enum", schema.get("const")))
    )
    target: Any = root if (reference := str(schema.get("$ref"))).startswith("#/") else None
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    for part in (target, *(one for name in ("anyOf", "oneOf", "allOf") for one in as_list(schema.get(name)))):
        yield from _types(part, root, seen)
