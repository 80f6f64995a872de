"""JSON and JSON Lines. The standard parser is used since scripts rely on its ways: NaN in, floats as repr out."""

import base64
import dataclasses
import datetime
import decimal
import io
import json
import re
import uuid
from array import array
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import msgspec
from PIL import Image

from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_MIN_VECTOR, _VECTOR_DEPTH = 32, 5
_LINE_WITHOUT_OBJECT = re.compile(r"(?:\A|[\r\n])(?!\{)[^\S\r\n]*\S")


def read_json(text: str, settings: Settings) -> Any:
    check_json_limits(text, settings)
    try:
        # Files joined with `cat` keep each one's byte-order mark.
        return json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise InferenceError(f"Not valid JSON: {error.msg.removesuffix(' at')} at {place}.") from None
    except ValueError:
        raise InferenceError("The JSON has a number with thousands of digits. Send it as a text.") from None
    except RecursionError:
        raise _too_deep(settings) from None


def read_object(body: bytes, settings: Settings) -> dict[str, Any]:
    if not isinstance(value := read_json(decode_text(body), settings), dict):
        raise InferenceError("The body must be a JSON object.")
    return value


def check_json_limits(text: str, settings: Settings) -> None:
    """Refuse JSON that is too deep or has too many values, before parsing makes 25 times its bytes of them."""
    if len(text) > settings.max_values or text.count("[") + text.count("{") > settings.max_json_depth:
        structure = _structure_of(text)
        Limit.VALUES.check(_count_values(structure), settings)
        steps = array("b", structure.translate(_DEPTH_STEPS, b","))
        if max(accumulate(steps), default=0) > settings.max_json_depth:
            raise _too_deep(settings)


def check_total_values(lines: str, settings: Settings) -> None:
    """Refuse JSON Lines with too many values in all."""
    if len(lines) > settings.max_values:
        Limit.VALUES.check(_count_values(_structure_of(lines)), settings)


def _structure_of(text: str) -> bytes:
    """The brackets and commas that stand outside strings."""
    data = text.encode("ascii", "ignore")
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    data = data.translate(None, _NOT_STRUCTURE)
    # Most strings have none of these in them, and dropping those first saves splitting at each.
    return b"".join(data.replace(b'""', b"").split(b'"')[::2]) if b'"' in data else data


def _count_values(structure: bytes) -> int:
    return len(structure.translate(None, b"]}"))


def _too_deep(settings: Settings) -> InferenceError:
    limit = settings.max_json_depth
    return InferenceError(f"The JSON is nested more than {limit} deep. SAGEMAKER_HF_MAX_JSON_DEPTH raises the limit.")


def is_json_lines(text: str, settings: Settings) -> bool:
    """Whether a body that was sent as JSON has a value on each of several lines, as a batch job's does."""
    stripped = text.strip()
    ends = [end for end in map(stripped.find, "\r\n") if end >= 0]
    if not ends:
        return False
    try:
        read_json(stripped[: min(ends)], settings)
    except InferenceError:
        # A broken first record: a single value spread over lines does not open an object on every one.
        return not _LINE_WITHOUT_OBJECT.search(text)
    return True


def write_json(value: Any) -> bytes:
    if _is_vectors(value, _VECTOR_DEPTH) and b"null" not in (written := msgspec.json.encode(value)):  # as for NaN
        return written
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=plain)
    except (TypeError, ValueError) as error:
        raise InferenceError(
            f"The prediction cannot be written as JSON: {error}. Convert it in predict_fn or postprocess_fn.", 500
        ) from error
    # Half of a surrogate pair has no UTF-8 form; this writes the escape that it came in as.
    return text.encode(errors="backslashreplace")


def _is_vectors(value: Any, depth: int) -> bool:
    """Whether a value is nothing but long lists of floats, which msgspec writes with the same digits, far sooner."""
    if not (depth and type(value) in (list, dict) and value):
        return False
    if type(value) is dict:
        return all(type(name) is str and name.isascii() and _is_vectors(one, depth - 1) for name, one in value.items())
    if type(value[0]) is float:
        return len(value) >= _MIN_VECTOR and set(map(type, value)) == {float}
    return all(_is_vectors(one, depth - 1) for one in value)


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


def write_event(value: Any) -> bytes:
    """A server-sent event."""
    return b"data:" + write_json(value) + b"\n\n"
