"""Check a request's parameters against a msgspec struct.

The parameters stay a dict, as they become a pipeline's keyword arguments, and a script may add objects of its own.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.validation import expected, has_surrogate, unknown_name

Struct = type[msgspec.Struct]

CALLERS_ONLY, NEVER_NULL = "callers only", "never null"
_CONTAINERS, _SCALARS = dict | list, str | int | float | None  # made once, as every parameter meets them


@dataclass(frozen=True)
class Field:
    """One field of a struct of parameters."""

    name: str
    kind: Any
    owner: Struct
    marks: tuple[Any, ...]  # conditions, CALLERS_ONLY and NEVER_NULL, from its Annotated type
    members: Mapping[str, "Field"] | None  # if it is a struct itself

    def accepts(self, value: Any) -> bool:
        """Whether a caller may give this value. 0 and 1 pass for a flag."""
        return self.has_type(value) or self.has_type(_as_flag(value))

    def has_type(self, value: Any) -> bool:
        if self.members is not None:
            return isinstance(value, dict)
        return _fits({self.name: value}, self.owner) and _meets(self.marks, value)

    def schema(self) -> dict[str, Any]:
        """Its JSON Schema, with words for what that cannot say."""
        if self.members is not None:
            return {"type": "object", "properties": {name: one.schema() for name, one in self.members.items()}}
        (schema,), structs = msgspec.json.schema_components([self.kind], ref_template="{name}")
        return _inlined(schema, structs) | {"description": expected(self.kind)}


Fields = Mapping[str, Field]


def struct(*parts: Struct, **kinds: Any) -> Struct:
    """A struct of optional fields: those of all `parts`, which inheritance cannot join, and these. The last wins."""
    kinds = {name: one.kind for part in parts for name, one in fields_of(part).items()} | kinds
    return msgspec.defstruct("Parameters", [(name, kind, msgspec.UNSET) for name, kind in kinds.items()])


@functools.cache
def fields_of(owner: Struct) -> dict[str, Field]:
    fields = {}
    for one in msgspec.structs.fields(owner):
        members = fields_of(one.type) if isinstance(one.type, type(msgspec.Struct)) else None
        fields[one.name] = Field(one.name, one.type, owner, getattr(one.type, "__metadata__", ()), members)
    return fields


def check_parameters(
    parameters: Mapping[str, Any],
    known: Fields,
    is_callers: Callable[[str], bool],
    *,
    all_values: bool = True,
    all_names: bool = True,
) -> dict[str, Any]:
    """A copy of `parameters` that holds nothing from the caller but known names with plain, checked values.

    A script or an operator may add any name. Their values are checked unless `all_values` is off. With `all_names`
    off, unknown names pass at the top level, for code that gives them a meaning of its own.
    """
    checked = {}
    for name, value in parameters.items():
        if (field := known.get(name)) is None:
            if all_names and _is_plain(value) and is_callers(name):
                if value is None:
                    continue
                raise unknown_name("parameter", name, known)
        elif value is None and NEVER_NULL in field.marks:
            continue
        elif field.members is not None and isinstance(value, dict):
            value = check_parameters(value, field.members, is_callers, all_values=all_values)
        elif value is not None and _is_plain(value) and not field.has_type(value):
            if field.has_type(_as_flag(value)):
                value = bool(value)
            elif (all_values and CALLERS_ONLY not in field.marks) or is_callers(name):
                raise _refusal(name, field.kind)
        checked[name] = value
    return checked


def accepts(kind: Any, value: Any) -> bool:
    return _fits(value, kind) and _meets(getattr(kind, "__metadata__", ()), value)


def require(name: str, value: Any, kind: Any) -> None:
    """Check one parameter, as where its bounds depend on the model."""
    if not (accepts(kind, value) or accepts(kind, _as_flag(value))):
        raise _refusal(name, kind)


def _fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeEncodeError):
        return False
    return True


def _inlined(schema: Any, structs: dict[str, Any]) -> Any:
    if isinstance(schema, dict):
        return {key: _inlined(one, structs) for key, one in structs.get(schema.get("$ref", ""), schema).items()}
    return [_inlined(one, structs) for one in schema] if isinstance(schema, list) else schema


def _as_flag(value: Any) -> Any:
    return bool(value) if type(value) is int and value in (0, 1) else value


def _meets(marks: tuple[Any, ...], value: Any) -> bool:
    return _is_encodable(value) and all(mark(value) for mark in marks if callable(mark))


def _is_encodable(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_encodable, value))
    return not (isinstance(value, str) and has_surrogate(value))


def _is_plain(value: Any) -> bool:
    """Whether JSON could have held `value`. Anything else was made by a script."""
    if isinstance(value, _CONTAINERS):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _SCALARS)


def _refusal(name: str, kind: Any) -> InferenceError:
    return InferenceError(f'The parameter "{name}" must be {expected(kind)}.')


def each(names: str, kind: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)
