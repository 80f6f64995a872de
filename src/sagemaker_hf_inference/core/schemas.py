"""JSON Schemas for what no struct checks: the inputs and answers whose forms a pipeline decides."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

Schema = dict[str, Any]
Form = Any  # a schema, or a type such as list[float]; bytes are a file in base64
# The type of one input's answer in a table: str, int, float, bool, FLOAT32, a list of one kind, or a dict of kinds.
Kind = Any
KindOf = Callable[[Mapping[str, Any], Path], Kind | None]  # from the parameters and the model's folder
FLOAT32 = "float32"


class TaskSchema(msgspec.Struct):
    """What a task takes and gives on /invocations. The default is for a script's own, which may be anything."""

    inputs: Schema = {}
    answer: Schema = {}
    example: Any = None  # of `inputs`, unless that holds a file
    parameters: dict[str, Any] = {}  # that the example needs
    file_type: str | None = None  # if the answer is a picture or a sound


def array(item: Form) -> Schema:
    return {"type": "array", "items": _schema(item)}


def either(*forms: Form) -> Schema:
    return {"anyOf": list(map(_schema, forms))}


def record(optional: dict[str, Form] | None = None, /, **required: Form) -> Schema:
    properties = {name: _schema(form) for name, form in (required | (optional or {})).items()}
    return {"type": "object", "properties": properties, "required": list(required)}


def one_or_many(item: Form, depth: int = 1) -> Schema:
    """An item, or a list of them, or up to `depth` lists within one another."""
    return either(item, array(item if depth == 1 else one_or_many(item, depth - 1)))


def generated(field: str) -> Schema:
    return one_or_many(record(**{field: either(str, CHAT)}), 2)


def kind_of_rows(kind: Kind, several_by: str = "", *, unless: tuple[str, ...] = ()) -> KindOf:
    """`kind`, or a list of it if the parameter `several_by` is not 1. Those in `unless` give it another form."""

    def kind_of(parameters: Mapping[str, Any], folder: Path) -> Kind | None:
        if any(map(parameters.get, unless)):
            return None
        return kind if parameters.get(several_by, 1) == 1 else [kind]

    return kind_of


def generated_rows(field: str) -> KindOf:
    return kind_of_rows({field: str}, "num_return_sequences", unless=("details", "return_tensors", "top_n_tokens"))


def _schema(form: Form) -> Schema:
    return form if isinstance(form, dict) else _of_type(form)


_of_type = cache(msgspec.json.schema)
LABEL = record(label=str, score=float | None)
LABELLED = {"label": str, "score": float}
RANKED_LABELS = kind_of_rows([LABELLED])
RANK = record({"text": str}, index=int, score=float)
CHAT = array(record(role=str, content={}))
TEXTS, FILES, LABELS, NUMBERS = one_or_many(str), one_or_many(bytes), one_or_many(LABEL, 2), one_or_many(list[float], 3)
STORY = "The ferry left Oslo at nine, an hour late, because Ada Berg, its captain, waited for the fog to lift."
