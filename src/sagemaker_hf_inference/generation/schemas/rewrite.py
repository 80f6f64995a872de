"""Rewrite a JSON schema for llguidance. The result may allow fewer values than the original, and never more."""

from typing import Any
from urllib.parse import unquote

from sagemaker_hf_inference.generation.schemas.strings import rewrite_string
from sagemaker_hf_inference.generation.schemas.unions import Schema, Unions

_ONE = ("items", "additionalItems", "additionalProperties")  # keywords that hold a schema
_SEVERAL = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties")
# What was reached through the first four gets a new name. Under an old "$schema", later keywords would be ignored.
_DROPPED = ("$defs", "definitions", "$id", "$anchor", "$schema", "default", "examples", "discriminator")
_ADVICE = {
    "uniqueItems": "Leave it out (in pydantic, use a list and not a set), and remove repeats from the answer",
    **dict.fromkeys(
        ("dependencies", "dependentRequired", "dependentSchemas", "if"), 'List the allowed objects in an "anyOf"'
    ),
    **dict.fromkeys(("unevaluatedProperties", "propertyNames"), 'Use "properties" and "additionalProperties"'),
    **dict.fromkeys(("unevaluatedItems", "contains"), 'Use "prefixItems" and "items"'),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), 'Use "$ref"'),
    "not": "Say which values are allowed",
}


def enforceable(schema: Schema) -> Schema:
    """Raises ValueError, with advice for the schema's author, if some of it cannot be enforced."""
    return _Rewriter(schema).rewritten()


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._bases: dict[int, Schema] = {}  # for each node, the nearest around it that has an "$id"
        self._named: dict[str, Schema] = {}  # by "$id" or "$anchor"
        self._index(root, root)
        self._unions = Unions(self._target_of)
        self._targets: list[Any] = []  # of references. Each becomes a definition, whose name is its place here
        self._places: dict[int, int] = {}
        self._copies: list[tuple[Schema, Schema]] = []

    def rewritten(self) -> Schema:
        root = self._rewrite(self._root)
        definitions = {str(place): self._rewrite(target) for place, target in enumerate(self._targets)}  # which grows
        for node, copy in self._copies:  # last, as a union may be found after its members
            if tags := self._unions.tags.get(id(node)):
                copy["required"] = list(dict.fromkeys([*copy.get("required", ()), *tags]))
        return {"allOf": [root], "$defs": definitions}

    def _rewrite(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node.get("not") in ({}, True):  # zod's `undefined`
            return False
        self._unions.note_tags(node)
        copy = {name: value for name, value in node.items() if name not in _DROPPED}
        if "$ref" in copy:
            copy |= self._reference_to(self._target_of(node))
        for name, value in copy.items():
            if name in _SEVERAL and isinstance(value, list):
                copy[name] = list(map(self._rewrite, value))
            elif name in _BY_NAME and isinstance(value, dict):
                copy[name] = {key: self._rewrite(part) for key, part in value.items()}
            elif name in _ONE:
                copy[name] = self._rewrite(value)
        if "propertyNames" in copy:
            self._rewrite_names(node, copy)
        if "oneOf" in copy:  # whose members `note_tags` has found to have no value in common
            union = {"anyOf": copy.pop("oneOf")}
            copy |= {"allOf": [*copy.get("allOf", ()), union]} if "anyOf" in copy else union
        if copy.get("uniqueItems") is False or copy.get("maxItems") in (0, 1):
            copy.pop("uniqueItems", None)
        if name := next((name for name in _ADVICE if name in copy), None):
            raise ValueError(f'"{name}" is not supported. {_ADVICE[name]}')
        rewrite_string(copy)
        self._copies.append((node, copy))
        return copy

    def _rewrite_names(self, node: Schema, copy: Schema) -> None:
        """Say in other keywords what "propertyNames" says of a map's keys, where they can."""
        names = node["propertyNames"]
        if isinstance(names, dict) and list(names) == ["$ref"]:
            names = self._target_of(names)
        if not isinstance(names, dict) or names.get("type", "string") != "string":
            return
        if names := {key: one for key, one in names.items() if key not in ("type", "title", "description")}:
            if node.get("properties") or node.get("patternProperties"):
                return
            rewrite_string(names)
            value = self._reference_to(node.get("additionalProperties", True))
            match list(names.items()):
                case [("enum", list(keys))] if all(isinstance(key, str) for key in keys):
                    copy["properties"] = dict.fromkeys(keys, value)
                case [("const", str(key))]:
                    copy["properties"] = {key: value}
                case [("pattern", str(pattern))]:
                    copy["patternProperties"] = {pattern: value}
                case _:
                    return
            copy["additionalProperties"] = False
        del copy["propertyNames"]

    def _reference_to(self, target: Any) -> Schema:
        if (place := self._places.setdefault(id(target), len(self._targets))) == len(self._targets):
            self._targets.append(target)
        return {"$ref": f"#/$defs/{place}"}

    def _index(self, node: Any, base: Schema) -> None:
        if isinstance(node, dict):
            for name, prefix in (("$id", ""), ("$anchor", "#")):
                if isinstance(node.get(name), str):
                    self._named[prefix + node[name]] = node
            base = self._bases[id(node)] = node if isinstance(node.get("$id"), str) else base
        for part in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            self._index(part, base)

    def _target_of(self, node: Schema) -> Any:
        """What a node's "$ref" points to. Those of a schema that was put into another may count from either's root."""
        if (reference := str(node["$ref"])) in self._named:
            return self._named[reference]
        address, _, pointer = reference.partition("#")
        for target in [self._named.get(address)] if address else [self._bases.get(id(node)), self._root]:
            for step in unquote(pointer).split("/")[1:]:
                if (target := _part_of(target, step)) is None:
                    break
            if isinstance(target, dict | bool) and pointer[:1] in ("", "/"):
                return target
        raise ValueError(f'the "$ref" to "{reference[:60]}" leads to no part of the schema. Put that part in "$defs"')


def _part_of(whole: Any, step: str) -> Any:
    """Take one step of a JSON pointer."""
    if isinstance(whole, list):
        return whole[int(step)] if step.isdecimal() and int(step) < len(whole) else None
    return whole.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(whole, dict) else None
