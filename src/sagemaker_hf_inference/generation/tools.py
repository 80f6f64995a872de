"""Which tools a chat may call, and the JSON schema that forces it to call them."""

import json
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from msgspec.structs import replace

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import GenerationRequest, Grammar, ToolCall, ToolChoice, as_list

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_CHECKED = {"type", "enum", "const", "anyOf", "$ref", "properties", "required", "additionalProperties", "items"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema"}
_MAX_CHECKS = 10_000


@dataclass
class Tools:
    listed: list[dict[str, Any]]  # as the caller wrote them, since a template prints them
    allowed: dict[str, dict[str, Any]]  # the functions that may be called, by name
    is_required: bool
    allows_several: bool
    order: tuple[str, ...] = ()  # the functions that must be called, one after another

    @staticmethod
    def chosen(listed: list[dict[str, Any]], choice: Any, *, allows_several: bool) -> "Tools | None":
        """The tools for OpenAI's "tools" and "tool_choice"."""
        if not all(map(_is_function, listed)):
            raise InferenceError(
                'Each of the "tools" must be {"type": "function", "function": {"name", "parameters"}}.'
            )
        functions = {tool["function"]["name"]: tool["function"] for tool in listed}
        tools = Tools(listed, functions, choice != "auto", allows_several)
        match choice:
            case "none" | "auto":
                return tools if listed and choice == "auto" else None
            case "required" if listed:
                return tools
            case {"function": {"name": str(name)}} if name in functions:
                return tools._forcing(name)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(some)}} if some:
                names = [tool["function"]["name"] if _is_function(tool) else "" for tool in some]
                if set(names) <= functions.keys():
                    return Tools(listed, {name: functions[name] for name in names}, mode == "required", allows_several)
        raise InferenceError('"tool_choice" must be none, auto or required, or name one of the functions in "tools".')

    def added_to(self, request: GenerationRequest) -> GenerationRequest:
        """The request with these tools. A grammar of its own then holds for an answer that is no call."""
        grammar = request.sampling.grammar
        if grammar and grammar.type != "json" and not self.is_required:
            raise InferenceError('A regex or a choice leaves no way to call "tools". Leave out one of the two.')
        if self.is_required or grammar:
            grammar = Grammar("json", self._schema([grammar.value] if grammar and not self.is_required else []))
        choice = ToolChoice(list(self.allowed), self.allows_several)
        return replace(
            request, tools=self.listed, tool_choice=choice, sampling=replace(request.sampling, grammar=grammar)
        )

    @property
    def may_repeat(self) -> bool:
        return not self.is_required and any(function.get("strict") for function in self.allowed.values())

    def to_repeat(self, calls: list[ToolCall]) -> "Tools | None":
        """What forces the same calls again, if the model wrote a strict one that may break its schema."""
        strict = [(call, function) for call in calls if (function := self.allowed[call.name]).get("strict")]
        is_sound = all(_surely_fits(call.arguments, _arguments_of(function)) for call, function in strict)
        return None if is_sound else self._forcing(*(call.name for call in calls))

    def _forcing(self, *names: str) -> "Tools":
        allowed = {name: self.allowed[name] for name in names}
        return Tools(self.listed, allowed, is_required=True, allows_several=len(names) > 1, order=names)

    def _schema(self, others: list[Any]) -> dict[str, Any]:
        parts = [*(_arguments_of(function) for function in self.allowed.values()), *others]
        places = [f"#/$defs/part{index}" for index in range(len(parts))]
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": place}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for name, place in zip(self.allowed, places, strict=False)
        ]
        definitions = {place.rpartition("/")[2]: _moved(part, place) for part, place in zip(parts, places, strict=True)}
        if len(self.order) > 1:
            listed = [calls[list(self.allowed).index(name)] for name in self.order]
            return {
                "type": "array",
                "prefixItems": listed,
                "items": False,
                "minItems": len(listed),
                "$defs": definitions,
            }
        return {"anyOf": [*calls, *({"$ref": place} for place in places[len(calls) :])], "$defs": definitions}


def _is_function(tool: Any) -> bool:
    match tool:
        case {"function": {"name": str()} as function}:
            return isinstance(function.get("parameters"), dict | None)
    return False


def _arguments_of(function: dict[str, Any]) -> dict[str, Any]:
    """A function's schema. Unless that says otherwise, it takes no argument that it does not name."""
    schema = function.get("parameters") or {"properties": {}}
    return {"type": "object"} | ({"additionalProperties": False} if "properties" in schema else {}) | schema


def _surely_fits(arguments: str, root: dict[str, Any]) -> bool:
    """Whether arguments keep to a schema of the plainest keywords, and need not be written again.

    This runs in the front, where a full validator would run a caller's patterns with no limit on their cost.
    """
    checks = iter(range(_MAX_CHECKS))

    def fits(value: Any, schema: Any) -> bool:
        next(checks)
        if isinstance(schema, bool) or schema.keys() - _CHECKED - _ANNOTATIONS:
            return schema is True
        kinds = {kind := _TYPES.get(type(value), "null"), "number" if kind == "integer" else kind}
        options = [schema["enum"]] if "enum" in schema else []
        options += [[schema["const"]]] if "const" in schema else []
        parts = [(one, schema.get("items", True)) for one in (value if kind == "array" else ())]
        if kind == "object":
            others, properties = schema.get("additionalProperties", True), schema.get("properties", {})
            parts = [(one, properties.get(name, others)) for name, one in value.items()]
        if "$ref" in schema:
            start, *names = schema["$ref"].split("/")
            parts.append((value, reduce(getitem, names, {"#": root}[start])))
        return (
            not kinds.isdisjoint(as_list(schema.get("type", kind)))
            and all(json.dumps(value) in map(json.dumps, allowed) for allowed in options)
            and (kind != "object" or value.keys() >= set(schema.get("required", ())))
            and any(fits(value, one) for one in schema.get("anyOf", [True]))
            and all(fits(*part) for part in parts)
        )

    try:
        return fits(json.loads(arguments), root)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, StopIteration):  # the grammar will judge
        return False


def _moved(schema: Any, place: str) -> Any:
    """A schema whose references to its own parts still hold once it stands at `place` in another."""
    if isinstance(schema, list):
        return [_moved(part, place) for part in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {name: _moved(part, place) for name, part in schema.items()}
    is_own = isinstance(target := schema.get("$ref"), str) and target.startswith("#")
    return moved | ({"$ref": place + schema["$ref"][1:]} if is_own else {})
