"""Show that no value suits two members of a "oneOf". It then means the same as an "anyOf", which a grammar can say.

A tag with a default is not required, so an object without it may suit several members. We have the model write it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import permutations, product
from typing import Any

from sagemaker_hf_inference.core.generation import as_list

Schema = dict[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
_ALL_TYPES = frozenset({*_TYPES.values(), "array", "object"})
_MAX_STEPS = 100_000  # for one schema, which is about a quarter of a second
_USE_ANY_OF = 'Use "anyOf", or give each member the "type" object and a property with a "const" of its own'


@dataclass
class _Shape:
    """Some of what a value must be to suit all of several schemas."""

    types: frozenset[str] = _ALL_TYPES
    values: set[Any] | None = None  # None for any
    required: set[str] = field(default_factory=set)
    allowed: set[str] | None = None  # the names of properties; None for any
    owners: dict[str, list[Schema]] = field(default_factory=dict)  # the schemas that describe each property

    def add(self, schema: Schema) -> None:
        if kinds := schema.get("type"):
            self.types &= {"number" if name == "integer" else name for name in as_list(kinds)}
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list) and all(type(value) in _TYPES for value in values):
            self.values = set(values) if self.values is None else self.values & set(values)
            self.types &= {_TYPES[type(value)] for value in values}
        self.required |= set(schema.get("required", ()))
        for name in (properties := schema.get("properties", {})):
            self.owners.setdefault(name, []).append(schema)
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            self.allowed = set(properties) if self.allowed is None else self.allowed & set(properties)

    def forbids(self, names: set[str]) -> bool:
        return self.allowed is not None and not names <= self.allowed


class Unions:
    """Looks at the unions of one schema."""

    def __init__(self, target_of: Callable[[Schema], Any]) -> None:
        self.tags: dict[int, dict[str, None]] = {}  # the properties to require, by the id of an object's schema
        self._target_of, self._steps = target_of, 0
        self._properties: dict[tuple[int, ...], list[_Shape]] = {}

    def note_tags(self, node: Schema) -> None:
        """Raises ValueError if the node has a "oneOf" that no tags make safe."""
        keyword = "oneOf" if "oneOf" in node else "anyOf"
        named: Any = node["discriminator"].get("propertyName") if isinstance(node.get("discriminator"), dict) else None
        if keyword not in node or not (named or keyword == "oneOf"):
            return
        members = [list(self._shapes([one], [node])) for one in node[keyword]]
        shapes = [shape for member in members for shape in member]
        for shape in shapes:
            if named in shape.owners:  # pydantic picks the member by it, and so never uses its default
                self._require(shape, named)
        are_tagged = all(named in shape.owners and shape.types == {"object"} for shape in shapes)
        marks = [tag for shape in shapes for tag in self._property(shape, named)] if are_tagged else shapes
        if keyword == "anyOf" or _are_distinct(marks):  # the usual cases, which so take no time for each pair
            return
        for first, second in permutations(members, 2):
            for one, other in product(first, second):
                if not (self._excludes(one, other) or self._excludes_by_tag(one, other)):
                    raise ValueError(f'one value may suit several members of a "oneOf". {_USE_ANY_OF}')

    def _excludes(self, one: _Shape, other: _Shape, depth: int = 3) -> bool:
        """Whether no value of one shape suits the other."""
        self._count(1 + (len(one.values or ()) + len(other.values or ())) // 50)
        if not (common := one.types & other.types) or _are_distinct([one, other]):
            return True
        if common != {"object"} or not depth:
            return False
        if one.forbids(other.required) or other.forbids(one.required):
            return True
        return any(self._differ_in(name, one, other, depth - 1) for name in one.required | other.required)

    def _excludes_by_tag(self, one: _Shape, other: _Shape) -> bool:
        """Whether that holds once the first has a tag that was optional, which is then noted."""
        for name in one.owners if one.types & other.types == {"object"} else ():
            is_tag = all(shape.values is not None for shape in self._property(one, name))
            if is_tag and self._differ_in(name, one, other, 0):
                self._require(one, name)
                return True
        return False

    def _differ_in(self, name: str, one: _Shape, other: _Shape, depth: int) -> bool:
        pairs = product(self._property(one, name), self._property(other, name))
        return all(self._excludes(*pair, depth) for pair in pairs)

    def _require(self, shape: _Shape, name: str) -> None:
        self.tags.setdefault(id(shape.owners[name][-1]), {})[name] = None

    def _property(self, shape: _Shape, name: str) -> list[_Shape]:
        parts = [owner["properties"][name] for owner in shape.owners.get(name, ())]
        if (key := tuple(map(id, parts))) not in self._properties:
            self._properties[key] = list(self._shapes(parts, []))
        self._count()
        return self._properties[key]

    def _shapes(self, parts: list[Any], found: list[Schema]) -> Iterator[_Shape]:
        """The shapes of which a value has at least one, if it suits all these schemas and those that were found."""
        parts, found, union = list(parts), list(found), None
        while parts:
            self._count()
            if isinstance(part := parts.pop(), dict):
                found.append(part)
                parts += [*part.get("allOf", ()), *([self._target_of(part)] if "$ref" in part else ())]
                union = union or part.get("oneOf") or part.get("anyOf")
        if union:
            for member in union:
                yield from self._shapes([member], found)
            return
        shape = _Shape()
        for schema in found:
            self._count(1 + sum(len(schema.get(name, ())) for name in ("enum", "properties", "required")) // 10)
            shape.add(schema)
        yield shape

    def _count(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError(f"its unions are too large to check. {_USE_ANY_OF}")


def _are_distinct(shapes: list[_Shape]) -> bool:
    """Whether each has only a few values, and none of them is another's."""
    values = [shape.values for shape in shapes if shape.values is not None]
    return len(values) == len(shapes) and sum(map(len, values)) == len(set().union(*values))
