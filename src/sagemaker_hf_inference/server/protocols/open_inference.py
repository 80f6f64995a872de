"""The Open Inference Protocol, version 2, as Triton and KServe speak it over HTTP."""

import json
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import read_object, write_json
from sagemaker_hf_inference.codecs.tensors import Tensor, parameters_of, read_tensors
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import value_in
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.protocols.fields import refuse_unknown
from sagemaker_hf_inference.server.protocols.invocations import Written, body_with, check_fan_out, members_of

JSON_LENGTH = "inference-header-content-length"
_FOR_TRITON_ITSELF = ("binary_data_output", "priority", "timeout", "sequence_id", "sequence_start", "sequence_end")

Layout = dict[str, list[tuple[str, str, list[int]]]]  # for inputs and outputs: each tensor's name, datatype and shape

TEXT = {"inputs": [("TEXT", "BYTES", [-1])], "outputs": [("PREDICTION", "BYTES", [-1])]}
ZERO_SHOT = {
    "inputs": [("sequence", "BYTES", [-1, 1]), ("labels", "BYTES", [-1, -1])],
    "outputs": [("scores", "FP32", [-1, -1]), ("ranked_labels", "BYTES", [-1, -1])],
}


@dataclass
class _ReplyForm:
    head: dict[str, str]
    wanted: dict[str, bool]  # the outputs to send, and whether each goes in binary
    shape: list[int]  # of the texts, or of the labels


def read_call(body: bytes, length: int | None, layout: Layout, settings: Settings) -> tuple[list[bytes], _ReplyForm]:
    """The bodies that a call stands for. `length` is that of its JSON, if binary tensors follow."""
    call: dict[str, Any]
    if length == 0:
        call, tensors = {"parameters": {"binary_data_output": True}}, {"TEXT": Tensor([1], [decode_text(body)])}
    else:
        call = read_object(body[:length], settings)
        tensors = read_tensors(call.get("inputs"), body[length or len(body) :], settings)
    if tensors.keys() != set(names := [name for name, *_ in layout["inputs"]]):
        raise InferenceError(f"The model takes the inputs {' and '.join(names)}, not {', '.join(tensors) or 'none'}.")
    wanted = _wanted(call, [name for name, *_ in layout["outputs"]])
    shared = members_of({name: value for name, value in parameters_of(call).items() if name not in _FOR_TRITON_ITSELF})
    texts, echoed = tensors[names[0]].values, {"id": str(call["id"])} if "id" in call else {}
    check_fan_out(len(texts), shared, settings)
    form = _ReplyForm(echoed, wanted, tensors[names[-1]].shape)
    if layout == TEXT:
        return [body_with(json.dumps(text), shared) for text in texts], form
    if len(form.shape) != 2 or form.shape[0] != len(texts):
        raise InferenceError(f"labels must have the shape [{len(texts)}, k]: a row for each sequence.")
    labels = (members_of({"candidate_labels": [label for label in row if label]}) for row in tensors["labels"].rows())
    return [body_with(json.dumps(text), shared, own) for text, own in zip(texts, labels, strict=True)], form


def write_reply(bodies: list[bytes], form: _ReplyForm) -> Written:
    answers = list(map(value_in, bodies))
    if "PREDICTION" in form.wanted:
        outputs = {"PREDICTION": Tensor(form.shape, [write_json(answer).decode() for answer in answers])}
    else:
        outputs = _ranked(answers, form.shape[1])
    described, binary = [], []
    for name, is_binary in form.wanted.items():
        tensor = outputs[name]
        if is_binary:
            binary.append(tensor.to_bytes())
        data = {"parameters": {"binary_data_size": len(binary[-1])}} if is_binary else {"data": tensor.values}
        described.append({"name": name, "datatype": tensor.datatype, "shape": tensor.shape, **data})
    head = write_json({**form.head, "outputs": described})
    headers = {"content-type": media_types.BYTES, JSON_LENGTH: str(len(head))} if binary else {}
    return b"".join([head, *binary]), headers


def _wanted(call: dict[str, Any], offered: list[str]) -> dict[str, bool]:
    """The outputs to send, and whether each goes in binary."""
    outputs = call.get("outputs") or [{"name": name} for name in offered]
    if not isinstance(outputs, list) or not all(
        isinstance(one, dict) and one.get("name") in offered for one in outputs
    ):
        raise InferenceError(f'Each of "outputs" must name one of: {", ".join(offered)}.')
    for output in outputs:
        refuse_unknown({name: value or None for name, value in parameters_of(output).items()}, ["binary_data"])
    usually = parameters_of(call).get("binary_data_output", False)
    return {output["name"]: bool(parameters_of(output).get("binary_data", usually)) for output in outputs}


def _ranked(answers: list[Any], width: int) -> dict[str, Tensor]:
    """Zero-shot answers as tensors. A row with fewer labels is filled up with empty ones, which score 0."""
    if not all(isinstance(answer, dict) and {"labels", "scores"} <= answer.keys() for answer in answers):
        raise InferenceError('For this protocol, the hooks must answer with "labels" and "scores".', 500)
    scores, labels = (
        [value for answer in answers for value in [*answer[key], *[filler] * width][:width]]
        for key, filler in (("scores", 0.0), ("labels", ""))
    )
    return {
        "scores": Tensor([len(answers), width], scores, "FP32"),
        "ranked_labels": Tensor([len(answers), width], labels),
    }


def error_body(path: str, error: InferenceError) -> Any:
    return {"error": error.message} if path.startswith("/v2") else None
