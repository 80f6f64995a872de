"""Check a request's parameters against a msgspec struct, and the types and structs that many tasks share.

The parameters stay a dict, as they become a pipeline's keyword arguments, and a script may add objects of its own.
No parameter that a caller may give names code, a template or a file.
"""

import functools
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.validation import expected, has_surrogate, unknown_name

Struct = type[msgspec.Struct]

MAX_INT32 = 2**31 - 1  # native code takes no more
_CALLERS_ONLY, _NEVER_NULL = "callers only", "never null"


@dataclass(frozen=True)
class Field:
    """One field of a struct of parameters."""

    name: str
    kind: Any
    owner: Struct
    marks: tuple[Any, ...]  # from `where`, `for_callers` and `never_null`
    members: Mapping[str, "Field"] | None  # if it is a struct itself

    def accepts(self, value: Any) -> bool:
        if self.members is not None:
            return isinstance(value, dict)
        return accepts(self.owner, {self.name: value}) and _meets(self.marks, value)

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
        elif value is None and _NEVER_NULL in field.marks:
            continue
        elif field.members is not None and isinstance(value, dict):
            value = check_parameters(value, field.members, is_callers, all_values=all_values)
        elif value is not None and _is_plain(value) and not field.accepts(value):
            if field.accepts(_as_flag(value)):
                value = bool(value)
            elif (all_values and _CALLERS_ONLY not in field.marks) or is_callers(name):
                raise _refusal(name, field.kind)
        checked[name] = value
    return checked


def accepts(kind: Any, value: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeEncodeError):
        return False
    return _meets(getattr(kind, "__metadata__", ()), value)


def require(name: str, value: Any, kind: Any) -> None:
    """Check one parameter, as where its bounds depend on the model."""
    if not (accepts(kind, value) or accepts(kind, _as_flag(value))):
        raise _refusal(name, kind)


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
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _refusal(name: str, kind: Any) -> InferenceError:
    return InferenceError(f'The parameter "{name}" must be {expected(kind)}.')


def each(names: str, kind: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


def whole(lowest: int = 1, highest: int = MAX_INT32) -> Any:
    return Annotated[int, Meta(ge=lowest, le=highest)]


def number(lowest: float | None = 0, highest: float = 1e6) -> Any:
    return Annotated[float, Meta(ge=lowest, le=highest)]


def text(longest: int = 100_000, shortest: int | None = None) -> Any:
    return Annotated[str, Meta(min_length=shortest, max_length=longest)]


def list_of(item: Any, longest: int, shortest: int | None = None) -> Any:
    return Annotated[list[item], Meta(min_length=shortest, max_length=longest)]


def pair(first: Any, second: Any) -> Any:
    """Not for a union with a bounded type, which crashes msgspec 0.23."""
    return tuple[first, second]


def matching(pattern: str, words: str) -> Any:
    # Python's $ would let a newline pass.
    return Annotated[str, Meta(max_length=200, pattern=rf"^(?:{pattern})$(?!\n)", description=words)]


def any_case(*choices: str) -> Any:
    kind = Annotated[str, Meta(extra_json_schema={"enum": list(choices)})]
    return where(kind, lambda value: value.lower() in choices, f"one of {', '.join(choices)}")


def where(kind: Any, holds: Callable[[Any], bool], words: str) -> Any:
    """A field's whole type, with a condition that msgspec cannot state."""
    return Annotated[kind, Meta(description=words), holds]


def for_callers(kind: Any) -> Any:
    """Other values work too, but only a script or an operator is trusted with them."""
    return Annotated[kind, _CALLERS_ONLY]


def never_null(kind: Any) -> Any:
    """A null is left out, as the library would take it for a value, and fail."""
    return Annotated[kind, _NEVER_NULL]


def _is_label_format(value: str) -> bool:
    """Whether `value.format(label)` only inserts the label. A format can also read attributes, or pad to gigabytes."""
    try:
        fields = [part[1:] for part in string.Formatter().parse(value) if part[1] is not None]
    except ValueError:
        return False
    return fields == [("", "", None)] or (0 < len(fields) <= 10 and set(fields) == {("0", "", None)})


FRACTION, NAME, SIDE = number(0, 1), text(100), Literal["left", "right"]
SCALAR = bool | number(-1e6) | text()
SEED = where(int, lambda value: 0 <= value < 2**64, f"a whole number from 0 to {2**64 - 1}")
TRUNCATION: Any = bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"]
PADDING = bool | Literal["longest", "max_length", "do_not_pad"]
LABEL_FORMAT = where(text(1000), _is_label_format, "a text with {} where the label goes, and no other braces")

COMMON = struct(batch_size=whole(), num_workers=whole(0))
# Clients of Hugging Face's hosted API send these, which mean nothing here.
HOSTED_API = struct(wait_for_model=bool, use_cache=bool)
SCORING = struct(top_k=whole(), function_to_apply=any_case("sigmoid", "softmax", "none"))
LENGTH = struct(truncation=TRUNCATION, max_length=whole(2))
FITTING = struct(LENGTH, padding=PADDING)
TOKENIZE = struct(
    FITTING,
    **each("add_special_tokens split_special_tokens verbose return_length", never_null(bool)),
    **each("return_token_type_ids return_attention_mask return_special_tokens_mask return_offsets_mapping", bool),
    return_overflowing_tokens=bool,
    padding_side=SIDE,
    pad_to_multiple_of=whole(1, 1024),
    stride=whole(0, 512),
)
QUESTIONS = struct(
    HOSTED_API,
    FITTING,
    **each("top_k topk", whole(1, 1000)),
    **each("max_answer_len max_question_len", whole()),
    **each("handle_impossible_answer align_to_words", bool),
    doc_stride=whole(0),
    max_seq_len=whole(8),
)
