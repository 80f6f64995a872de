"""Give a body that has no place for parameters, such as a file, those in the query or the custom attributes."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import Decoded, Reader, read_blank_line
from sagemaker_hf_inference.codecs.query import CUSTOM_ATTRIBUTES, read_attributes, read_query
from sagemaker_hf_inference.handler.exchange import Exchange
from sagemaker_hf_inference.messages import Request
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.unknown_names import warn_of_unknown


def with_outside_parameters(decoded: Decoded, exchange: Exchange, task: Task) -> Decoded:
    request = exchange.request
    is_json = exchange.content_type.kind in (media_types.JSON, media_types.JSON_LINES)
    if is_json or not (request.query or CUSTOM_ATTRIBUTES in request.headers):
        return decoded
    if not (parameters := _parameters_of(request, task)):
        return decoded
    readers = [read if read is read_blank_line else partial(_read_with, read, parameters) for read in decoded.readers]
    return replace(decoded, readers=readers)


def _parameters_of(request: Request, task: Task) -> dict[str, Any]:
    """Both places also carry a proxy's or a script's own data, so a name that the task does not know is left alone."""
    known = task.known_parameters

    def accepts(name: str, value: Any) -> bool:
        return known is not None and name in known and known[name].accepts(value)

    in_query, attributes = read_query(request.query, accepts), read_attributes(request.headers, accepts)
    marked = attributes["parameters"] if isinstance(attributes.get("parameters"), dict) else {}
    if known is None:
        return marked | in_query
    warn_of_unknown(in_query, known, "In a query, the parameter")
    return marked | {name: value for name, value in (attributes | in_query).items() if name in known}


def _read_with(read: Reader, parameters: dict[str, Any]) -> Any:
    value = read()  # an array, or an object with "inputs"
    return (value if isinstance(value, dict) else {"inputs": value}) | {"parameters": copy.deepcopy(parameters)}
