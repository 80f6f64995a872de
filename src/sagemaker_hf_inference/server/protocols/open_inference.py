"""The Open Inference Protocol, version 2, as Triton and KServe speak it over HTTP. All our inputs are texts."""

import json
import math
import struct
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.libraries import DISTRIBUTION, own_version
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.messages import Description, Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import unknown_name
from sagemaker_hf_inference.server.calls import (
    Body,
    Call,
    body_with,
    check_fan_out,
    json_response,
    members_of,
    offload,
    read_body,
    reply_from,
)
from sagemaker_hf_inference.server.routes import PlainError, Route, with_any_version

_JSON_LENGTH = "inference-header-content-length"
_FOR_TRITON_ITSELF = ("binary_data_output", "priority", "timeout", "sequence_id", "sequence_start", "sequence_end")
_LENGTH = struct.Struct("<I")  # of each element of a binary tensor

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]
_Shape = Annotated[list[Annotated[int, msgspec.Meta(ge=1, lt=2**40)]], msgspec.Meta(min_length=1, max_length=4)]


class InferError(PlainError):
    prefix = "/v2"


class TensorMetadata(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]


class Signature(msgspec.Struct):
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


TEXT = Signature([TensorMetadata("TEXT", "BYTES", [-1])], [TensorMetadata("PREDICTION", "BYTES", [-1])])
ZERO_SHOT = Signature(
    [TensorMetadata("sequence", "BYTES", [-1, 1]), TensorMetadata("labels", "BYTES", [-1, -1])],
    [TensorMetadata("scores", "FP32", [-1, -1]), TensorMetadata("ranked_labels", "BYTES", [-1, -1])],
)


class BinaryData(msgspec.Struct):
    binary_data_size: _Size | None = None


class InputTensor(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(max_length=50)]
    datatype: Literal["BYTES"]
    shape: _Shape
    data: list[Any] | None = None
    parameters: BinaryData | None = None


class WantedOutput(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class InferBody(Body, forbid_unknown_fields=False):
    inputs: list[InputTensor]
    outputs: list[WantedOutput] = msgspec.field(default_factory=list)
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)
    id: Any = None

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Some languages write an empty object as a list, or the reverse."""
        return fields | {name: fields.get(name) or None for name in ("outputs", "parameters")}


class OutputTensor(TensorMetadata, omit_defaults=True):
    data: list[Any] | None = None
    parameters: BinaryData | None = None


class InferAnswer(msgspec.Struct, omit_defaults=True, kw_only=True):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[OutputTensor]


class _ReplyForm(msgspec.Struct):
    id: str | None
    is_binary: dict[str, bool]  # for each output to send
    shape: list[int]  # of the texts, or of the labels


_route = partial(Route, errors=InferError)
_of_a_model = partial(with_any_version, "/v2/models/{name}")


def _signature(model: Description | None) -> Signature:
    return ZERO_SHOT if model and model.task == "zero-shot-classification" else TEXT


@_route("GET", "/v2", "The server's name and version, as Triton gives them")
async def server_metadata(call: Call) -> dict[str, Any]:
    return {"name": DISTRIBUTION, "version": own_version(), "extensions": ["binary_tensor_data"]}


@_route("GET", "/v2/health/live", "Whether the server runs", needs_key=False)
async def live(call: Call) -> dict[str, Any]:
    return {"live": True}


@_route("GET", ["/v2/health/ready", *_of_a_model("/ready")], "Whether requests can be answered", needs_key=False)
async def ready(call: Call) -> Response:
    is_ready = call.find_model().is_healthy if call.path_params else call.registry.is_healthy
    return json_response({**call.path_params, "ready": is_ready}, 200 if is_ready else 503)


@_route("GET", _of_a_model(), "A model's tensors")
async def model_metadata(call: Call) -> dict[str, Any]:
    model = call.find_model()
    tensors = msgspec.structs.asdict(_signature(model.description))
    return {"name": model.name, "versions": [model.version], "platform": DISTRIBUTION, **tensors}


@_route("GET", _of_a_model("/config"), "A model's configuration, as Triton gives it")
async def model_config(call: Call) -> dict[str, Any]:
    model = call.find_model()
    signature = _signature(model.description)
    has_batch_axis = signature is ZERO_SHOT

    def described(tensor: TensorMetadata) -> dict[str, Any]:
        data_type = "TYPE_" + tensor.datatype.replace("BYTES", "STRING")
        return {"name": tensor.name, "data_type": data_type, "dims": tensor.shape[has_batch_axis:]}

    return {
        "name": model.name,
        "platform": DISTRIBUTION,
        "backend": "python",
        "max_batch_size": model.settings.batch_size if has_batch_axis else 0,
        "input": list(map(described, signature.inputs)),
        "output": list(map(described, signature.outputs)),
    }


@_route("POST", _of_a_model("/infer"), "Predict, as Triton and KServe do", InferBody, InferAnswer)
async def infer(call: Call) -> Response:
    call.choose()
    version, body = call.model.version, await call.body()
    length, header = None, call.headers.get(_JSON_LENGTH)
    if header is not None:
        if not (header.isdecimal() and len(header) < 20 and int(header) <= len(body)):
            raise InferenceError(f"{_JSON_LENGTH} must be a whole number from 0 to {len(body)}.")
        length = int(header)
    bodies, form = await offload(len(body), read_call, body, length, _signature(call.description), call.settings)
    return await reply_from(await call.invoke_all(bodies), _write, form, call.model.name, version)


def read_call(
    body: bytes, length: int | None, signature: Signature, settings: Settings
) -> tuple[list[bytes], _ReplyForm]:
    """The bodies that a call stands for. `length` is that of its JSON, if binary tensors follow."""
    if length == 0:
        asked = InferBody([InputTensor("TEXT", "BYTES", [1], [decode_text(body)])], [], {"binary_data_output": True})
    else:
        asked = read_body(body[:length], InferBody, settings)
    names, given = [one.name for one in signature.inputs], [one.name for one in asked.inputs]
    if sorted(given) != sorted(names):
        raise InferenceError(f"The model takes the inputs {' and '.join(names)}, not {', '.join(given[:9]) or 'none'}.")
    values = _read_texts(asked.inputs, body[length or len(body) :], settings)
    texts, shape = values[names[0]], asked.inputs[given.index(names[-1])].shape
    shared = members_of({name: value for name, value in asked.parameters.items() if name not in _FOR_TRITON_ITSELF})
    check_fan_out(len(texts), shared, settings)
    form = _ReplyForm(None if asked.id is None else str(asked.id), _wanted(asked, signature), shape)
    if signature == TEXT:
        return [body_with(json.dumps(text), shared) for text in texts], form
    if len(shape) != 2 or shape[0] != len(texts):
        raise InferenceError(f"labels must have the shape [{len(texts)}, k]: a row for each sequence.")
    rows = (values["labels"][start : start + shape[1]] for start in range(0, math.prod(shape), shape[1]))
    labels = (members_of({"candidate_labels": list(filter(None, row))}) for row in rows)
    return [body_with(json.dumps(text), shared, own) for text, own in zip(texts, labels, strict=True)], form


def _wanted(asked: InferBody, signature: Signature) -> dict[str, bool]:
    """The outputs to send, and whether each goes in binary."""
    offered, wanted = [one.name for one in signature.outputs], {}
    for output in asked.outputs or map(WantedOutput, offered):
        if output.name not in offered:
            raise InferenceError(f'Each of "outputs" must name one of: {", ".join(offered)}.')
        options = output.parameters or {}
        wanted[output.name] = bool(options.pop("binary_data", asked.parameters.get("binary_data_output")))
        if unknown := [name for name, value in options.items() if value]:
            raise unknown_name("field", unknown[0], ["binary_data"])
    return wanted


def _read_texts(tensors: list[InputTensor], binary: bytes, settings: Settings) -> dict[str, list[str]]:
    """Each tensor's elements in row-major order, by its name. `binary` is what follows the JSON in the body."""
    texts, offset, budget = {}, 0, Budget(settings)
    for tensor in tensors:
        name, count = tensor.name, math.prod(tensor.shape)
        if (size := tensor.parameters.binary_data_size if tensor.parameters else None) is None:
            texts[name] = _flatten(tensor)
        elif offset + size <= len(binary):
            texts[name] = _unpack(binary[offset : offset + size], name, min(count, settings.max_inputs))
            offset += size
        else:
            raise InferenceError(f"The binary_data_size of {name} is more than the {len(binary) - offset} bytes left.")
        budget.spend(Limit.INPUTS, found := len(texts[name]))
        if found != count:
            has = found if found < count else "more"
            raise InferenceError(f"The shape {tensor.shape} of {name} needs {count} elements, and it has {has}.")
    if offset != len(binary):
        raise InferenceError(f"{len(binary) - offset} bytes after the JSON belong to no input. Check binary_data_size.")
    return texts


def _flatten(tensor: InputTensor) -> list[str]:
    """The texts of a tensor in JSON, from lists nested to any depth."""
    texts: list[str] = []
    pending: list[Any] = [tensor.data]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += reversed(item)
        elif isinstance(item, str):
            texts.append(item)
        else:
            raise InferenceError(f'The "data" of {tensor.name} must be a list of texts.')
    return texts


def _unpack(data: bytes, name: str, count: int) -> list[str]:
    """The elements of a binary tensor. Reading stops at one more than `count`."""
    texts: list[str] = []
    offset = 0
    try:
        while offset < len(data):
            if len(texts) > count:
                return texts
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            texts.append(data[start:offset].decode())
    except (struct.error, UnicodeDecodeError):
        offset = -1
    if offset != len(data):
        raise InferenceError(
            f"Each element of {name} must be a little-endian 4-byte length, then that many bytes of UTF-8."
        )
    return texts


def _pack(values: list[Any], datatype: str) -> bytes:
    if datatype == "FP32":
        return struct.pack(f"<{len(values)}f", *values)
    encoded = (text.encode(errors="backslashreplace") for text in values)
    return b"".join(_LENGTH.pack(len(data)) + data for data in encoded)


def _write(answers: list[Any], form: _ReplyForm, model: str, version: str) -> Response:
    outputs, binary = [], []
    for name, is_binary in form.is_binary.items():
        values, datatype = _values_of(name, answers, form.shape[-1]), "FP32" if name == "scores" else "BYTES"
        if is_binary:
            binary.append(_pack(values, datatype))
            outputs.append(OutputTensor(name, datatype, form.shape, parameters=BinaryData(len(binary[-1]))))
        else:
            outputs.append(OutputTensor(name, datatype, form.shape, values))
    answer = InferAnswer(model_name=model, model_version=version, id=form.id, outputs=outputs)
    head = write_json(msgspec.to_builtins(answer))
    headers = {"content-type": media_types.BYTES, _JSON_LENGTH: str(len(head))} if binary else {}
    return Response(200, b"".join([head, *binary]), headers)


def _values_of(output: str, answers: list[Any], width: int) -> list[Any]:
    """An output's elements. A zero-shot row with fewer labels is filled up with empty ones, which score 0."""
    if output == "PREDICTION":
        return [write_json(answer).decode() for answer in answers]
    if not all(isinstance(answer, dict) and {"labels", "scores"} <= answer.keys() for answer in answers):
        raise InferenceError('For this protocol, the hooks must answer with "labels" and "scores".', 500)
    key, filler = ("scores", 0.0) if output == "scores" else ("labels", "")
    return [value for answer in answers for value in [*answer[key], *[filler] * width][:width]]
