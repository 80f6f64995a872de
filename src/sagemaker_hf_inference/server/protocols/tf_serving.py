"""TensorFlow Serving's REST API."""

import base64
import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.calls import Body, Call, body_with, check_fan_out, members_of, reply_from
from sagemaker_hf_inference.server.protocols.about import openai_entry
from sagemaker_hf_inference.server.routes import PlainError, Route, with_any_version

_Rows = Annotated[list[Any], msgspec.Meta(min_length=1, description='a list of texts, or of objects with "input_ids"')]


class TfError(PlainError):
    prefix = "/v1/models/"


class TfPredict(Body):
    instances: _Rows | None = None
    inputs: Any = None
    signature_name: Literal["serving_default", ""] = ""
    parameters: dict[str, Any] | None = None

    def translate(self, settings: Settings) -> tuple[list[bytes], Callable[[list[Any]], dict[str, Any]]]:
        """A body for each row, and what writes the reply."""
        if not (rows := self.instances or _rows_of(self.inputs, settings)) or None not in (self.instances, self.inputs):
            raise InferenceError('Send exactly one of "instances", a list of rows, and "inputs", their columns.')
        check_fan_out(len(rows), shared := members_of(self.parameters or {}), settings)
        inputs = [_input_of(row) for row in rows]
        are_tensors = all(isinstance(one, dict) and "input_ids" in one for one in inputs)
        write = partial(_write, in_rows=bool(self.instances), are_tensors=are_tensors)
        return [body_with(json.dumps(one), shared) for one in inputs], write


_route = partial(Route, errors=TfError)
_of_a_model = partial(with_any_version, "/v1/models/{name}")


@_route("GET", _of_a_model(), "A model's state, as TensorFlow Serving and OpenAI give it")
async def status(call: Call) -> dict[str, Any]:
    name = call.path_params["name"]
    if name not in call.registry.models and (base := call.registry.with_adapter(name)):
        return openai_entry(base, name)
    model = call.find_model()
    state = "AVAILABLE" if model.is_healthy else "LOADING"
    version = {"version": model.version, "state": state, "status": {"error_code": "OK", "error_message": ""}}
    return {"model_version_status": [version], **openai_entry(model)}


@_route("GET", _of_a_model("/metadata"), "A model's signature, as TensorFlow Serving gives it")
async def metadata(call: Call) -> dict[str, Any]:
    model = call.find_model()
    tensors = model.description.tensors if model.description else {}

    def described(name: str, rank: int, dtype: str) -> dict[str, Any]:
        shape = {"dim": [{"size": "-1", "name": ""}] * rank, "unknown_rank": False}
        return {"dtype": dtype if tensors else "DT_STRING", "tensor_shape": shape, "name": f"{name}:0"}

    signature: dict[str, Any] = {
        side: {name: described(name, rank, dtype) for name, rank in tensors.get(side, {default: 1}).items()}
        for side, default, dtype in [("inputs", "text", "DT_INT32"), ("outputs", "predictions", "DT_FLOAT")]
    }
    signatures = {"serving_default": signature | {"method_name": "tensorflow/serving/predict"}}
    spec = {"name": model.name, "signature_name": "", "version": model.version}
    return {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}


@_route("POST", _of_a_model(":predict"), "Predict, as TensorFlow Serving does", TfPredict)
async def predict(call: Call) -> Response:
    call.choose()
    bodies, write = await call.read(TfPredict.translate)
    return await reply_from(await call.invoke_all(bodies), write)


def _write(answers: list[Any], *, in_rows: bool, are_tensors: bool) -> dict[str, Any]:
    names = list(answers[0]) if are_tensors and all(isinstance(one, dict) for one in answers) else []
    if len(names) == 1:
        answers = [answer[names[0]] for answer in answers]
    if in_rows:
        return {"predictions": answers}
    return {"outputs": {name: [one[name] for one in answers] for name in names} if len(names) > 1 else answers}


def _rows_of(inputs: Any, settings: Settings) -> list[Any]:
    if not isinstance(inputs, dict) or "b64" in inputs:
        return inputs if isinstance(inputs, list) else [] if inputs is None else [inputs]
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
