"""The routes of Text Generation Inference, whose defaults differ from a pipeline's: greedy, and only the new text."""

import json
from typing import Any

import msgspec

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import read_object
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Description, Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.calls import Call, offload, reply_from, require_answer
from sagemaker_hf_inference.server.protocols.fields import refuse_unknown
from sagemaker_hf_inference.server.protocols.invocations import body_with, members_of, require_writer, task_of
from sagemaker_hf_inference.server.routes import ErrorBody, Route
from sagemaker_hf_inference.workers.worker import LiveStream

_NEUTRAL_SAMPLING = {"temperature": (0, 1), "top_k": (0,), "top_p": (1,), "typical_p": (1,)}
_TASKS = ("text-generation", "text2text-generation")


def generates(description: Description | None) -> bool:
    return task_of(description) in _TASKS


class TgiError(ErrorBody):
    error: str
    error_type: str

    @classmethod
    def of(cls, error: InferenceError) -> "TgiError":
        kind = "validation" if error.status < 500 else "overloaded" if error.status == 503 else "generation"
        return cls(error.message, kind)


class GenerateBody(msgspec.Struct):
    inputs: str
    parameters: dict[str, Any] = {}


class Generation(msgspec.Struct):
    generated_text: str


@Route("POST", "/generate", "Write the new text", GenerateBody, Generation, TgiError, per_model=True, suits=generates)
async def generate(call: Call) -> Response:
    return await reply_from(await call.invoke_all([await _read(call, stream=False)]), generation_in)


@Route(
    "POST", "/generate_stream", "Write it token by token", GenerateBody, errors=TgiError, per_model=True,
    suits=lambda model: generates(model) and model.streams, answer_media_types=[media_types.EVENTS],
)  # fmt: skip
async def generate_stream(call: Call) -> LiveStream:
    return await stream_tokens(call, await _read(call, stream=True))


async def _read(call: Call, *, stream: bool) -> bytes:
    body = await call.body()
    call.choose(suits=generates)
    require_writer(call.description)
    return await offload(len(body), read_call, body, stream, call.description, call.settings)


def read_call(body: bytes, stream: bool, description: Description | None, settings: Settings) -> bytes:
    call = read_object(body, settings)
    refuse_unknown(call, ["inputs", "parameters", "stream", "model", *_options_of(description)])
    if call.get("stream") and not stream:
        raise InferenceError('This route answers all at once. Leave out "stream", or use /generate_stream.')
    return translated(call, stream, description, settings)


def _options_of(description: Description | None) -> dict[str, Any]:
    return (description and description.facts.parameters) or {}


def translated(call: dict[str, Any], stream: bool, description: Description | None, settings: Settings) -> bytes:
    """The body for /invocations."""
    if not isinstance(call.get("inputs"), str) or not isinstance(call.get("parameters"), dict | None):
        raise InferenceError('Send {"inputs": "a text", "parameters": {...}}.')
    loose = {name: value for name, value in call.items() if name in _options_of(description)}
    given = {name: value for name, value in (loose | (call.get("parameters") or {})).items() if value is not None}
    samples = any(given[name] not in neutral for name, neutral in _NEUTRAL_SAMPLING.items() if name in given)
    parameters = given | {"do_sample": True} if samples else given
    defaults: dict[str, Any] = {"do_sample": False, "num_beams": 1}
    if task_of(description) == "text-generation":
        defaults["return_full_text"] = False
    elif parameters.get("return_full_text") is False:  # which is all that an encoder-decoder gives
        del parameters["return_full_text"]
    if parameters.get("do_sample"):  # where a pipeline has 0.7 and 50
        defaults |= {"temperature": 1.0, "top_k": 0}
    defaults = {name: value for name, value in defaults.items() if name not in (settings.parameters or {})}
    return body_with(json.dumps(call["inputs"]), members_of(defaults | parameters), stream=stream)


async def stream_tokens(call: Call, body: bytes) -> LiveStream:
    answer = await call.invoke(msgspec.structs.replace(call.json_request(body), wants_tokens=True))
    if isinstance(answer, Response):
        require_answer(answer)
        raise InferenceError("The script answered all at once. Use /generate, or have it return an iterator.")
    return answer


def generation_in(answers: list[Any]) -> dict[str, Any]:
    (answer,) = answers
    answer = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
    answer = {"generated_text": answer} if isinstance(answer, str) else answer
    if not isinstance(answer, dict) or "generated_text" not in answer:
        raise InferenceError('This route answers with one "generated_text", and the model gave none. Use /invocations.')
    return answer
