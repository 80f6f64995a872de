"""TensorFlow Serving's REST API."""

import base64
import json
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.codecs.json_format import read_object, write_json
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import value_in
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.protocols.fields import refuse_unknown
from sagemaker_hf_inference.server.protocols.invocations import Written, body_with, check_fan_out, members_of

SIGNATURE = "serving_default"


@dataclass
class _Layout:
    in_rows: bool
    are_tensors: bool


def read_call(body: bytes, settings: Settings) -> tuple[list[bytes], _Layout]:
    call = read_object(body, settings)
    refuse_unknown(call, ("instances", "inputs", "signature_name", "parameters"))
    if not isinstance(call.get("parameters"), dict | None):
        raise InferenceError('"parameters" must be an object such as {"top_k": 2}.')
    if call.get("signature_name") not in (None, "", SIGNATURE):
        raise InferenceError(f'The only "signature_name" is {SIGNATURE}.')
    if ("instances" in call) == ("inputs" in call):
        raise InferenceError('Send exactly one of "instances", a list of rows, and "inputs", their columns.')
    rows = call["instances"] if "instances" in call else _rows_of(call["inputs"], settings)
    if not isinstance(rows, list) or not rows:
        raise InferenceError('"instances" must be a list of texts, or of objects with "input_ids".')
    check_fan_out(len(rows), shared := members_of(call.get("parameters") or {}), settings)
    inputs = [_input_of(row) for row in rows]
    are_tensors = all(isinstance(one, dict) and "input_ids" in one for one in inputs)
    return [body_with(json.dumps(one), shared) for one in inputs], _Layout("instances" in call, are_tensors)


def write_reply(bodies: list[bytes], layout: _Layout) -> Written:
    answers = list(map(value_in, bodies))
    names = list(answers[0]) if layout.are_tensors and all(isinstance(one, dict) for one in answers) else []
    if len(names) == 1:
        answers = [answer[names[0]] for answer in answers]
    if layout.in_rows:
        return write_json({"predictions": answers}), {}
    return write_json({"outputs": {n: [one[n] for one in answers] for n in names} if len(names) > 1 else answers}), {}


def _rows_of(inputs: Any, settings: Settings) -> Any:
    if not isinstance(inputs, dict) or "b64" in inputs:
        return inputs if isinstance(inputs, list) else [inputs]
    if not all(isinstance(column, list) for column in inputs.values()) or len(set(map(len, inputs.values()))) != 1:
        raise InferenceError('Each column of "inputs" must be a list, and all of one length.')
    check_fan_out(len(next(iter(inputs.values()))), "".join(inputs), settings)  # each row repeats the names
    return [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]


def _input_of(row: Any) -> Any:
    if isinstance(row, list) and row and isinstance(row[0], int):
        return {"input_ids": row}
    if not isinstance(row, dict):
        return row
    if row.keys() == {"b64"}:
        try:
            return base64.b64decode(row["b64"], validate=True).decode()
        except UnicodeDecodeError:  # an image or a sound, which tasks take in base64
            return row["b64"]
        except (ValueError, TypeError):
            raise InferenceError('A "b64" value is not base64.') from None
    values = {name: _input_of(value) if isinstance(value, dict) else value for name, value in row.items()}
    return values["text"] if values.keys() == {"text"} else values


def error_body(path: str, error: InferenceError) -> Any:
    return {"error": error.message} if path.startswith("/v1/models/") else None
