"""Keep transformers from opening a path or a URL that came from the request."""

import os
from collections.abc import Iterator
from typing import Any

from sagemaker_hf_inference.codecs import embedded
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.patches.guards.caller import Caller

_MAX_PATH_LENGTH = 4096
_PROSE = ("text", "question", "content", "role", "type")  # fields whose text is never opened


def refuse_callers_paths(inputs: Any, current: Caller) -> None:
    """Refuse a path, or a URL on a host that is not listed. Those that the script chose itself pass."""
    for text in _paths_in(inputs):
        if embedded.is_url(text):
            if current.sent(text):
                embedded.require_listed(text, current.settings)
        elif len(text) < _MAX_PATH_LENGTH and ("://" in text or os.path.exists(text)) and current.sent(text):
            raise InferenceError("Paths are never opened. Send the file's bytes, in base64 if inside JSON.")


def _paths_in(value: Any) -> Iterator[str]:
    """Each text among a pipeline's inputs, or a chat's parts, that might be opened."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            if name != "candidate_labels" and (name not in _PROSE or isinstance(item, list)):
                yield from _paths_in(item)
    elif isinstance(items := getattr(value, "messages", value), list | tuple):  # a chat comes wrapped
        for item in items:
            yield from _paths_in(item)
