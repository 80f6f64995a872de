"""Read the fields of a query or a JSON object."""

from collections.abc import Mapping
from typing import Any

from sagemaker_hf_inference.errors import InferenceError


def whole_number(given: Mapping[str, Any], name: str, default: int, *, lowest: int = 0, highest: int = 10**9) -> int:
    """A field that must be a whole number within bounds."""
    text = str(default if given.get(name) is None else given[name])
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and lowest <= int(text) <= highest):
        raise InferenceError(f"{name} must be a whole number from {lowest} to {highest}.")
    return int(text)
