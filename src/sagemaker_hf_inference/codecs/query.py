"""Values that are written as text: in a URL's query, or in SageMaker's custom attributes."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"

_NEXT_ATTRIBUTE = re.compile(r"[&;]|,(?=\s*\w+=)")
_TRUNCATED = "truncated_inputs"
_MAX_ATTRIBUTES = 1024  # characters, as SageMaker allows
_MAX_BRACKETS = 100  # which bounds the depth of all that walks the value later
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the requests library writes them

Accepts = Callable[[str, Any], bool]  # whether a parameter of this name takes this value


def read_query(query: str, accepts: Accepts = lambda name, value: False) -> dict[str, Any]:
    return _typed(parse_qsl(query, keep_blank_values=True), accepts)


def read_attributes(headers: Mapping[str, str], accepts: Accepts = lambda name, value: False) -> dict[str, Any]:
    """The members of a JSON object, or NAME=VALUE pairs. Attributes may be any text, so others give nothing."""
    text = headers.get(CUSTOM_ATTRIBUTES, "")
    if isinstance(value := _value_of(text), dict):
        return value
    pairs = (part.partition("=") for part in _NEXT_ATTRIBUTE.split(text))
    return _typed([(unquote(name.strip()), unquote(value.strip())) for name, equals, value in pairs if equals], accepts)


def truncation_headers(headers: Mapping[str, str], places: Iterable[int]) -> dict[str, str]:
    """The headers that say which inputs were truncated. Of the two, SageMaker passes on only the attributes.

    Any attributes in `headers` stay, in their own form. A list that does not fit beside them ends in dots.
    """
    own = re.sub(rf"(^|;){_TRUNCATED}=[\d,.]*$", "", headers.get(CUSTOM_ATTRIBUTES, ""))
    members = _value_of(own)

    def written(listed: str) -> str:
        if isinstance(members, dict):
            return json.dumps(members | {_TRUNCATED: listed}, separators=(",", ":"))
        return f"{own};{_TRUNCATED}={listed}" if own else f"{_TRUNCATED}={listed}"

    listed, room = ",".join(map(str, sorted(set(places)))), _MAX_ATTRIBUTES - len(written(""))
    if len(listed) > room:
        listed = listed[: listed.rfind(",", 0, max(room - 3, 0)) + 1] + "..."
    return {"x-input-truncated": "true", CUSTOM_ATTRIBUTES: written(listed) if len(listed) <= room else own}


def _typed(pairs: Iterable[tuple[str, str]], accepts: Accepts) -> dict[str, Any]:
    """For each name, the first reading of its text that it accepts, or else the likeliest. A repeated one is a list."""
    texts: dict[str, list[str]] = {}
    for name, text in pairs:
        texts.setdefault(name, []).append(text)
    parameters = {}
    for name, given in texts.items():
        readings: list[Any] = [list(map(_value_of, given)), given]
        if len(given) == 1:
            readings = [_value_of(given[0]), given[0], given[0].split(","), list(map(_value_of, given[0].split(",")))]
        parameters[name] = next((one for one in readings if accepts(name, one)), readings[0])
    return parameters


def _value_of(text: str) -> Any:
    if text.count("[") + text.count("{") > _MAX_BRACKETS:
        return text
    try:
        return _PYTHON_WORDS[text] if text in _PYTHON_WORDS else json.loads(text, parse_constant=str)
    except ValueError:
        return text
