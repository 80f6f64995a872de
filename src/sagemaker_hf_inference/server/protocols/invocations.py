"""How a protocol asks the model: with the requests that /invocations would get, so through the same queue and hooks."""

import json
from typing import Any

from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Limit
from sagemaker_hf_inference.messages import Response, message_in
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.settings import Settings

Written = tuple[bytes, dict[str, str]]  # a reply's body, and its own headers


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


def require_answer(response: Response, place: str = "") -> None:
    if response.status >= 400:
        raise InferenceError(place + message_in(response.body), response.status)
