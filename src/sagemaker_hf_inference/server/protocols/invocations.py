"""Other APIs' calls on /invocations, the only route that SageMaker passes on."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import content_type_of
from sagemaker_hf_inference.codecs.json_format import read_object
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Description, Request, error_response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.calls import Reply, as_reply, offload
from sagemaker_hf_inference.server.models.served_model import ServedModel, Version
from sagemaker_hf_inference.server.protocols import openai, openai_requests, openai_responses, rerank


@dataclass(frozen=True)
class Guest:
    """A kind of call, which is known by a field that stands where "inputs" would."""

    field: str
    suits: Callable[[Description], bool]  # whether such a body is ours to read, and not a hook's
    read: Callable[[dict[str, Any], str, Settings, Description], Any]  # from the fields and the query; None if not ours
    answer: Callable[[ServedModel, Request, Any, Version | None], Awaitable[Reply]]
    body_type: type
    answer_type: type


GUESTS = (
    Guest(
        "messages",
        lambda model: model.takes_chat_calls,
        openai_requests.read_invocation,
        openai.answer,
        openai_requests.ChatBody,
        openai.Completion,
    ),
    Guest(
        "input",
        lambda model: model.takes_chat_calls and model.facts.has_chat_template and model.uses_defaults("preprocess"),
        openai_responses.read_invocation,
        openai_responses.answer,
        openai_responses.ResponsesBody,
        openai_responses.ResponseObject,
    ),
    Guest("documents", rerank.takes_calls, rerank.read_invocation, rerank.answer, rerank.RerankBody, rerank.Reranking),
)


async def invoke(model: ServedModel, request: Request, pin: Version | None = None) -> Reply:
    """The answer to a request for /invocations, in the form of the API that its body is from."""
    body, description = request.body, model.description
    places = [
        place
        for place, one in enumerate(GUESTS)
        if description and one.suits(description) and f'"{one.field}"'.encode() in body
    ]
    try:
        is_json = places and content_type_of(request.headers.get("content-type"), body).kind == media_types.JSON
        if is_json and (
            found := await offload(len(body), _read, body, request.query, places, model.settings, description)
        ):
            headers = request.headers | dict.fromkeys(["content-type", "accept"], media_types.JSON)
            return await GUESTS[found[0]].answer(model, replace(request, body=b"", headers=headers), found[1], pin)
    except InferenceError as error:
        return error_response(error)
    return as_reply(await model.answer(request, pin))


def _read(body: bytes, query: str, places: list[int], settings: Settings, model: Description) -> tuple[int, Any] | None:
    try:
        fields = read_object(body, settings)
    except InferenceError:  # which the worker will say, unless it is JSON Lines
        return None
    place = next((place for place in places if GUESTS[place].field in fields and "inputs" not in fields), None)
    asked = None if place is None else GUESTS[place].read(fields, query, settings, model)
    return None if place is None or asked is None else (place, asked)
