"""The routes of Text Generation Inference, whose defaults differ from a pipeline's: greedy, and only the new text."""

from typing import Any

import msgspec
from msgspec.structs import replace

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import read_object
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import GenerationRequest, pack
from sagemaker_hf_inference.core.messages import Description, Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.server.calls import Body, Call, offload, reply_from, require_answer
from sagemaker_hf_inference.server.routes import ErrorBody, Route
from sagemaker_hf_inference.workers.worker import LiveStream

_NEUTRAL_SAMPLING = {"temperature": (0, 1), "top_k": (0,), "top_p": (1,), "typical_p": (1,)}


def generates(description: Description) -> bool:
    return description.task in ("text-generation", "text2text-generation")


class TgiError(ErrorBody):
    error: str
    error_type: str

    @classmethod
    def of(cls, error: InferenceError) -> "TgiError":
        kind = "validation" if error.status < 500 else "overloaded" if error.status == 503 else "generation"
        return cls(error.message, kind)


class GenerateBody(Body):
    inputs: str
    parameters: dict[str, Any] = {}  # noqa: RUF012
    stream: bool = False
    model: Any = None  # which clients repeat here


class Generation(msgspec.Struct):
    generated_text: str


@Route("POST", "/generate", "Write the new text", GenerateBody, Generation, TgiError, per_model=True, suits=generates)
async def generate(call: Call) -> Response:
    return await reply_from(await generate_whole(call, await _read(call, stream=False)), generation_in)


@Route(
    "POST", "/generate_stream", "Write it token by token", GenerateBody, errors=TgiError, per_model=True,
    suits=lambda model: generates(model) and model.streams, answer_media_types=[media_types.EVENTS],
)  # fmt: skip
async def generate_stream(call: Call) -> LiveStream:
    return await stream_tokens(call, await _read(call, stream=True))


async def _read(call: Call, *, stream: bool) -> bytes:
    body = await call.body()
    call.choose(suits=generates)
    return await offload(len(body), _read_call, body, stream, call.description, call.settings)


def _read_call(body: bytes, stream: bool, description: Description, settings: Settings) -> bytes:
    fields = read_object(body, settings)
    loose = _loose(fields, description)
    asked = convert({name: value for name, value in fields.items() if name not in loose}, GenerateBody)
    if asked.stream and not stream:
        raise InferenceError('This route answers all at once. Leave out "stream", or use /generate_stream.')
    return translated(fields, stream, description, settings)


def _loose(fields: dict[str, Any], description: Description) -> dict[str, Any]:
    """The task's parameters that stand beside "inputs"."""
    return {name: value for name, value in fields.items() if name in (description.facts.parameters or {})}


def translated(fields: dict[str, Any], stream: bool, description: Description, settings: Settings) -> bytes:
    """The packed `GenerationRequest` for a body that has been checked."""
    given = _loose(fields, description) | (fields.get("parameters") or {})
    given = {name: value for name, value in given.items() if value is not None}
    if any(given[name] not in neutral for name, neutral in _NEUTRAL_SAMPLING.items() if name in given):
        given["do_sample"] = True
    defaults: dict[str, Any] = {"do_sample": False, "num_beams": 1}
    if description.task == "text-generation":
        defaults["return_full_text"] = False
    elif given.get("return_full_text") is False:  # which is all that an encoder-decoder gives
        del given["return_full_text"]
    if given.get("do_sample"):  # where a pipeline has 0.7 and 50
        defaults |= {"temperature": 1.0, "top_k": 0}
    parameters = {name: value for name, value in defaults.items() if name not in (settings.parameters or {})} | given
    # They stay as they came, for a hook to read, or for the task to lay over the server's defaults.
    return pack(GenerationRequest(prompt=fields["inputs"], stream=stream, pipeline_options=parameters))


async def generate_whole(call: Call, request: bytes) -> list[Response]:
    return await call.invoke_all([request], replace(call.json_request(), is_generation=True))


async def stream_tokens(call: Call, request: bytes) -> LiveStream:
    answer = await call.invoke(replace(call.json_request(request), is_generation=True))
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
