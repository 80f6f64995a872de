"""How a protocol asks the model: with the requests that /invocations would get, so through the same queue and hooks."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.messages import Request, Response, message_in
from sagemaker_hf_inference.server.http import registry_of, request_for, while_connected
from sagemaker_hf_inference.server.served_model import ServedModel


def model_in_path(http: HttpRequest) -> ServedModel:
    """A model has one version, which protocols write as 1 or as 1.0."""
    model, asked = registry_of(http).named(http.path_params["name"]), http.path_params.get("version")
    if asked is not None and asked.removesuffix(".0") != model.version.removesuffix(".0"):
        raise InferenceError(f"{model.name} has no version {asked[:20]}. Its version is {model.version}.", 404)
    return model


def task_of(model: ServedModel) -> str | None:
    return model.pool.description.task if model.pool.description else None


def request_with(http: HttpRequest, inputs: Any, parameters: dict[str, Any] | None = None, **more: Any) -> Request:
    body = json.dumps({"inputs": inputs, **({"parameters": parameters} if parameters else {}), **more})
    return request_for(http, body.encode(), content_type=media_types.JSON, accept=media_types.JSON)


async def ask(http: HttpRequest, model: ServedModel, requests: Iterable[Request]) -> list[Response]:
    """These protocols have one status for a whole call, so the first refusal is raised."""
    responses = await while_connected(http, model.answer_all(requests))
    for number, response in enumerate(responses):
        require_answer(response, f"Input {number}: " if len(responses) > 1 else "")
    return responses


def require_answer(response: Response, place: str = "") -> None:
    if response.status >= 400:
        raise InferenceError(place + message_in(response.body), response.status)


def reply_from(value: Any, responses: Sequence[Response]) -> HttpResponse:
    """`value` is bytes or JSON. It gets the headers that the answers had, such as the flag for a text that was cut."""
    headers = {name: text for response in responses for name, text in response.headers.items()}
    headers["content-type"] = media_types.BYTES if isinstance(value, bytes) else media_types.JSON
    return HttpResponse(value if isinstance(value, bytes) else write_json(value), headers=headers)
