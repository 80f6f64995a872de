"""JSON and JSON Lines. The standard parser is used since scripts rely on its ways: NaN in, floats as repr out."""

import base64
import dataclasses
import datetime
import decimal
import io
import json
import re
import uuid
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from PIL import Image

from sagemaker_hf_inference.codecs.text import LINE_END, split_lines
from sagemaker_hf_inference.errors import InferenceError

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_BRACKET = re.compile(r"[\[\]{}]")


def read_json(text: str, max_depth: int) -> Any:
    too_deep = InferenceError(
        f"The JSON is nested more than {max_depth} deep. SAGEMAKER_HF_MAX_JSON_DEPTH raises the limit."
    )
    if text.count("[") + text.count("{") > max_depth and _is_deeper(text, max_depth):
        raise too_deep
    try:
        # Files joined with `cat` keep each one's byte-order mark.
        return json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise InferenceError(f"Not valid JSON: {error.msg.removesuffix(' at')} at {place}.") from None
    except RecursionError:
        raise too_deep from None


def _is_deeper(text: str, limit: int) -> bool:
    steps = (1 if bracket[0] in "[{" else -1 for bracket in _BRACKET.finditer(_STRING.sub("", text)))
    return any(depth > limit for depth in accumulate(steps))


def is_json_lines(text: str, max_depth: int) -> bool:
    """Whether a body that was sent as JSON has a value on each of several lines, as a batch job's does."""
    first, *rest = LINE_END.split(text.strip(), maxsplit=1)
    if not rest:
        return False
    try:
        read_json(first, max_depth)
    except InferenceError:
        # A broken first record: a single value spread over lines does not open an object on every one.
        return all(line.startswith("{") for line in split_lines(text) if line.strip())
    return True


def write_json(value: Any) -> bytes:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=plain)
    except (TypeError, ValueError) as error:
        raise InferenceError(
            f"The prediction cannot be written as JSON: {error}. Convert it in predict_fn or postprocess_fn.", 500
        ) from error
    # Half of a surrogate pair has no UTF-8 form; this writes the escape that it came in as.
    return text.encode(errors="backslashreplace")


def plain(value: Any) -> Any:
    """The nearest thing to `value` that JSON has."""
    if hasattr(value, "tolist"):  # NumPy, torch and pandas
        return value.tolist()
    if hasattr(value, "numpy"):  # TensorFlow
        return value.numpy()
    if isinstance(value, Image.Image):
        buffer = io.BytesIO()
        value.save(buffer, "PNG")
        value = buffer.getvalue()
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | decimal.Decimal | uuid.UUID):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | Iterator):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
