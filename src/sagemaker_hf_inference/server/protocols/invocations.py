"""The bodies of /invocations, to which every other protocol translates its calls."""

import json
from typing import Any

from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings


def invocation(inputs: Any, parameters: dict[str, Any]) -> bytes:
    return body_with(json.dumps(inputs), members_of(parameters))


def members_of(fields: dict[str, Any]) -> str:
    """An object's JSON without its braces, to be written once and put into many bodies."""
    return json.dumps(fields)[1:-1]


def body_with(inputs: str, *parameters: str, stream: bool = False) -> bytes:
    """The body for /invocations, from the JSON of its inputs and the `members_of` its parameters."""
    fields = [f'"inputs": {inputs}']
    if members := ", ".join(filter(None, parameters)):
        fields.append(f'"parameters": {{{members}}}')
    if stream:
        fields.append('"stream": true')
    return f"{{{', '.join(fields)}}}".encode()


def check_fan_out(count: int, shared: str, settings: Settings) -> None:
    """Refuse a call that would become too many requests, or too large ones, as each repeats what is `shared`."""
    Limit.INPUTS.check(count, settings)
    Limit.BODY_BYTES.check(count * len(shared), settings)


def listed(inputs: str | list[str], settings: Settings) -> list[str]:
    texts = [inputs] if isinstance(inputs, str) else inputs
    Limit.INPUTS.check(len(texts), settings)
    return texts


def without_nulls(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
