"""Read the fields of a query or a JSON object."""

from collections.abc import Collection, Mapping
from typing import Any

from sagemaker_hf_inference.core.checks import unknown_name
from sagemaker_hf_inference.core.errors import InferenceError


def refuse_unknown(given: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse a field that nothing would read, as its sender expects it to change the answer. Null asks for nothing."""
    for name, value in given.items():
        if name not in known and value is not None:
            raise unknown_name("field", name, known)


def whole_number(given: Mapping[str, Any], name: str, default: int, *, lowest: int = 0, highest: int = 10**9) -> int:
    """A field that must be a whole number within bounds."""
    text = str(default if given.get(name) is None else given[name])
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and lowest <= int(text) <= highest):
        raise InferenceError(f"{name} must be a whole number from {lowest} to {highest}.")
    return int(text)
