"""How a protocol asks the model: with the requests that /invocations would get, so through the same queue and hooks."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Budget, Limit
from sagemaker_hf_inference.messages import Request, Response, message_in
from sagemaker_hf_inference.server.http.requests import registry_of, request_for, while_connected
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.settings import Settings

Written = tuple[bytes, dict[str, str]]  # a reply's body, and its own headers


def model_in_path(http: HttpRequest) -> ServedModel:
    """A model has one version, which protocols write as 1 or as 1.0."""
    model, asked = registry_of(http).named(http.path_params["name"]), http.path_params.get("version")
    if asked is not None and asked.removesuffix(".0") != model.version.removesuffix(".0"):
        raise InferenceError(f"{model.name} has no version {asked[:20]}. Its version is {model.version}.", 404)
    return model


def task_of(model: ServedModel) -> str | None:
    return model.pool.description.task if model.pool.description else None


def members_of(fields: dict[str, Any]) -> str:
    """An object's JSON without its braces, to be written once and put into many bodies."""
    return json.dumps(fields)[1:-1]


def body_with(inputs: str, *parameters: str, stream: bool = False) -> bytes:
    """The body for /invocations, from the JSON of its inputs and the `members_of` its parameters."""
    members = ", ".join(filter(None, parameters))
    more = f', "parameters": {{{members}}}' * bool(members) + ', "stream": true' * stream
    return f'{{"inputs": {inputs}{more}}}'.encode()


def check_fan_out(count: int, shared: str, settings: Settings) -> None:
    """Refuse a call that would become too many requests, or too large ones, as each repeats what is `shared`."""
    Limit.INPUTS.check(count, settings)
    Limit.BODY_BYTES.check(count * len(shared), settings)


def request_with(http: HttpRequest, body: bytes, parts: int) -> Request:
    request = request_for(http, body, content_type=media_types.JSON, accept=media_types.JSON)
    return replace(request, parts=parts)


async def ask(http: HttpRequest, model: ServedModel, bodies: Sequence[bytes]) -> list[Response]:
    """The answers to one call's bodies. The call has one status and one budget, so the first refusal ends it."""

    def requests() -> Iterator[Request]:
        first = request_with(http, b"", len(bodies))
        return (replace(first, body=body) for body in bodies)

    async def gather() -> list[Response]:
        responses: list[Response] = []
        budget, size = Budget(model.settings), 0
        async with aclosing(model.answer_all(requests())) as answers:
            async for response in answers:
                require_answer(response, f"Input {len(responses)}: " if len(bodies) > 1 else "")
                budget.add(response.usage.spent)
                Limit.ANSWER_BYTES.check(size := size + len(response.body), model.settings)
                responses.append(response)
        return responses

    return await while_connected(http, gather())


def require_answer(response: Response, place: str = "") -> None:
    if response.status >= 400:
        raise InferenceError(place + message_in(response.body), response.status)


async def reply_from(responses: Sequence[Response], write: Callable[..., Written], *arguments: Any) -> HttpResponse:
    """The reply that `write` makes of the answers' bodies, with their headers, such as the flag for truncation."""
    bodies = [response.body for response in responses]
    body, own = await offload(sum(map(len, bodies)), write, bodies, *arguments)
    headers = {name: text for response in responses for name, text in response.headers.items()}
    return HttpResponse(body, headers=headers | {"content-type": media_types.JSON} | own)
