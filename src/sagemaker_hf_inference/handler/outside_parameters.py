"""Give a body the parameters in the query, and one that has no place for any also those in the custom attributes."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import Decoded, Reader, read_blank_line
from sagemaker_hf_inference.codecs.query import CUSTOM_ATTRIBUTES, read_attributes, read_query
from sagemaker_hf_inference.core.messages import ADAPTER_FIELD
from sagemaker_hf_inference.core.validation import warn_of_unknown
from sagemaker_hf_inference.handler.request import RequestState
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.loose_options import option_names


def with_outside_parameters(decoded: Decoded, state: RequestState, task: Task, *, is_default: bool) -> Decoded:
    """`is_default` says that no hook predicts, which would get a JSON body as it was sent."""
    request = state.request
    is_json = state.content_type.kind in (media_types.JSON, media_types.JSON_LINES)
    if is_json and not (is_default and task.known_parameters):
        return decoded
    headers = {} if is_json else request.headers
    if not (request.query or CUSTOM_ATTRIBUTES in headers):
        return decoded
    if not (parameters := _parameters_of(request.query, headers, task, is_default=is_default)):
        return decoded
    readers = [read if read is read_blank_line else partial(_read_with, read, parameters) for read in decoded.readers]
    return replace(decoded, readers=readers)


def _parameters_of(query: str, headers: dict[str, str], task: Task, *, is_default: bool) -> dict[str, Any]:
    """Both places also carry a proxy's or a script's own data, so a name that the task does not know is left alone."""
    known = task.known_parameters

    def accepts(name: str, value: Any) -> bool:
        return known is not None and name in known and known[name].accepts(value)

    in_query, attributes = read_query(query, accepts), read_attributes(headers, accepts)
    marked = attributes["parameters"] if isinstance(attributes.get("parameters"), dict) else {}
    if known is None:
        return marked | in_query
    options = option_names(task) if is_default else known.keys()
    warn_of_unknown(in_query, [*options, ADAPTER_FIELD], "In a query, the parameter")
    return marked | {name: value for name, value in (attributes | in_query).items() if name in options}


def _read_with(read: Reader, parameters: dict[str, Any]) -> Any:
    value = read()
    data = value if isinstance(value, dict) else {"inputs": value}
    if not isinstance(own := data.get("parameters") or {}, dict):
        return data  # for the task to refuse
    return data | {"parameters": copy.deepcopy(parameters) | own}
