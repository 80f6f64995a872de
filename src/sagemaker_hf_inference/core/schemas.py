"""JSON Schemas for what no struct checks: the inputs and answers whose forms a pipeline decides."""

from typing import Any

import msgspec

Schema = dict[str, Any]


class TaskSchema(msgspec.Struct):
    """What a task takes and gives on /invocations. The default is for a script's own, which may be anything."""

    inputs: Schema = {}
    answer: Schema = {}
    example: Any = None  # of `inputs`, unless that holds a file
    parameters: dict[str, Any] = {}  # that the example needs
    file_type: str | None = None  # if the answer is a picture or a sound


def array(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def record(optional: dict[str, Schema] | None = None, /, **required: Schema) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def one_or_many(item: Schema, depth: int = 1) -> Schema:
    """An item, or a list of them, or up to `depth` lists within one another."""
    return either(item, array(item if depth == 1 else one_or_many(item, depth - 1)))


def generated(field: str) -> Schema:
    return one_or_many(record(**{field: either(TEXT, CHAT)}), 2)


TEXT: Schema = {"type": "string"}
NUMBER: Schema = {"type": "number"}
INTEGER: Schema = {"type": "integer"}
FLAG: Schema = {"type": "boolean"}
NULL: Schema = {"type": "null"}
FILE: Schema = {"type": "string", "contentEncoding": "base64"}
VECTOR = array(NUMBER)
LABEL = record(label=TEXT, score=either(NUMBER, NULL))
RANK = record({"text": TEXT}, index=INTEGER, score=NUMBER)
CHAT = array(record(role=TEXT, content={}))
TEXTS, FILES, LABELS, NUMBERS = one_or_many(TEXT), one_or_many(FILE), one_or_many(LABEL, 2), one_or_many(VECTOR, 3)
STORY = "The ferry left Oslo at nine, an hour late, because Ada Berg, its captain, waited for the fog to lift."
