"""OpenAI's tools: the schema that forces a call, and finding calls in what a model writes of its own accord."""

import json
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError

_MARK = "<tool_call>"
_BETWEEN_CALLS = re.compile(r"(?:\s|;|</?tool_call>)*")
_MAX_TOOLS = 128


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any]

    def written(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}  # Mistral's take no other length


@dataclass
class Tools:
    listed: list[dict[str, Any]]  # as the caller wrote them
    allowed: dict[str, dict[str, Any]]  # the functions that may be called, by name
    is_required: bool
    takes_several: bool
    order: tuple[str, ...] = ()  # the functions that must be called, one after another

    def options(self, grammar: dict[str, Any] | None) -> dict[str, Any]:
        """The parameters of the request. `grammar` is that of an answer which is no call."""
        if not (self.is_required or grammar):
            return {"tools": self.listed}
        others = [grammar["value"]] if grammar and not self.is_required else []
        return {"tools": self.listed, "grammar": {"type": "json", "value": self._schema(others)}}

    def forcing(self, *names: str) -> "Tools":
        allowed = {name: self.allowed[name] for name in names}
        return Tools(self.listed, allowed, is_required=True, takes_several=len(names) > 1, order=names)

    def _schema(self, others: list[dict[str, Any]]) -> dict[str, Any]:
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


def tools_in(call: dict[str, Any]) -> Tools | None:
    listed, choice = call.get("tools") or [], call.get("tool_choice") or "auto"
    if not isinstance(listed, list) or len(listed) > _MAX_TOOLS or not all(map(_is_function, listed)):
        raise InferenceError(
            f'"tools" must list up to {_MAX_TOOLS} of {{"type": "function", "function": {{"name", "parameters"}}}}.'
        )
    functions = {tool["function"]["name"]: tool["function"] for tool in listed}
    tools = Tools(listed, functions, choice != "auto", call.get("parallel_tool_calls") is not False)
    match choice:
        case "none":
            return None
        case "auto":
            return tools if listed else None
        case "required" if listed:
            return tools
        case {"function": {"name": str(name)}} if name in functions:
            return tools.forcing(name)
    raise InferenceError('"tool_choice" must be none, auto or required, or name one of the functions in "tools".')


class CallFinder:
    """Holds back text from where a call may begin: at a <tool_call> tag, or at the start of an answer in JSON."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._held = tools, ""
        self._has_begun = self._is_in_call = False

    def release(self, text: str) -> str:
        self._held += text
        if not self._has_begun and self._held.strip():
            self._has_begun, self._is_in_call = True, self._held.lstrip().startswith(("{", "["))
        if self._is_in_call or not self._has_begun:
            return ""
        held = self._held
        self._is_in_call = _MARK in held
        starts = (at for at in range(len(held)) if _MARK.startswith(held[at : at + len(_MARK)]))
        end = next(starts, len(held))
        self._held = held[end:]
        return held[:end]

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The calls, or else the text that was held back for nothing."""
        calls = _calls_in(self._held, self._tools.allowed) if self._is_in_call else []
        return ("", calls if self._tools.takes_several else calls[:1]) if calls else (self._held, [])


def _calls_in(text: str, names: Collection[str]) -> list[ToolCall]:
    """The calls that a text consists of. If anything else is among them, there are none."""
    values, at = list[Any](), 0
    try:
        while (gap := _BETWEEN_CALLS.match(text, at)) and gap.end() < len(text):
            value, at = json.JSONDecoder().raw_decode(text, gap.end())
            values += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError):
        return []
    calls = []
    for value in values:
        match value:
            # The second is Llama's.
            case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)} if (
                name in names
            ):
                calls.append(ToolCall(name, given))
            case _:
                return []
    return calls


def _is_function(tool: Any) -> bool:
    match tool:
        case {"function": {"name": str()} as function}:
            return isinstance(function.get("parameters"), dict | None)
    return False


def _arguments_of(function: dict[str, Any]) -> dict[str, Any]:
    """A function's schema. Unless that says otherwise, it takes no argument that it does not name."""
    schema = function.get("parameters") or {"properties": {}}
    return {"type": "object"} | ({"additionalProperties": False} if "properties" in schema else {}) | schema


def _moved(schema: Any, place: str) -> Any:
    """A schema whose references to its own parts still hold once it stands at `place` in another."""
    if isinstance(schema, list):
        return [_moved(part, place) for part in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {name: _moved(part, place) for name, part in schema.items()}
    is_own = isinstance(target := schema.get("$ref"), str) and target.startswith("#")
    return moved | ({"$ref": place + schema["$ref"][1:]} if is_own else {})
