"""Check a pipeline's call, such as a script's `model(data["inputs"], **data["parameters"])`."""

import functools
import os
from collections.abc import Iterator
from typing import Any

from sagemaker_hf_inference.checks import check_parameters
from sagemaker_hf_inference.codecs import embedded
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Limit
from sagemaker_hf_inference.tasks.guards import caller
from sagemaker_hf_inference.tasks.parameters import lookup

_LONGEST_PATH = 4096
_PROSE = ("text", "question", "content", "role", "type")  # fields whose text no pipeline opens


def guard(module: Any) -> None:
    call = module.Pipeline.__call__

    @functools.wraps(call)
    def checked_call(pipeline: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if (current := caller.current) is None:
            return call(pipeline, inputs, *arguments, **keywords)
        with current.ending_stream(keywords.get("streamer")):
            return call(pipeline, inputs, *arguments, **_checked(pipeline, inputs, keywords, current))

    module.Pipeline.__call__ = checked_call


def _checked(pipeline: Any, inputs: Any, keywords: dict[str, Any], current: caller.Caller) -> dict[str, Any]:
    current.refuse_code(keywords)
    # An unknown name is the script's to judge: on its way to anything that runs code, it meets another guard.
    known = lookup.of_pipeline(pipeline)
    keywords = check_parameters(keywords, known, current.names, all_values=False, all_names=False)
    # Neither changes an answer, and the first starts processes.
    if keywords.get("num_workers") and current.names("num_workers"):
        del keywords["num_workers"]
    if (keywords.get("batch_size") or 0) > current.settings.batch_size and current.names("batch_size"):
        keywords["batch_size"] = current.settings.batch_size

    count = len(inputs) if isinstance(inputs, list) else 1
    current.budget.spend(Limit.INPUTS, count * lookup.count_labels(keywords))
    if lookup.opens_files(pipeline):
        for text in _places_in(inputs):
            _refuse_callers_place(text, current)
    return keywords


def _places_in(value: Any) -> Iterator[str]:
    """Each text among a pipeline's inputs that it might open."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            if name != "candidate_labels" and (name not in _PROSE or isinstance(item, list)):
                yield from _places_in(item)
    elif isinstance(items := getattr(value, "messages", value), list | tuple):  # a chat comes wrapped
        for item in items:
            yield from _places_in(item)


def _refuse_callers_place(text: str, current: caller.Caller) -> None:
    """Refuse a path, or a URL on a host that is not listed, if it came from the request."""
    if embedded.is_url(text):
        if current.sent(text):
            embedded.require_listed(text, current.settings)
    elif len(text) < _LONGEST_PATH and ("://" in text or os.path.exists(text)) and current.sent(text):
        raise InferenceError("Paths are never opened. Send the file's bytes, in base64 if inside JSON.")
