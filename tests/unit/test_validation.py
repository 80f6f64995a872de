"""A refusal names the field and what it takes, and never repeats the value."""

from typing import Annotated, Literal

import msgspec
import pytest

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.validation import convert


class Words(msgspec.Struct, tag="text", forbid_unknown_fields=True):
    text: Annotated[str, msgspec.Meta(max_length=3)]


class Picture(msgspec.Struct, tag="image"):
    url: str


class Body(msgspec.Struct, forbid_unknown_fields=True):
    count: Annotated[int, msgspec.Meta(ge=1, le=5)] = 1
    side: Literal["left", "right"] | None = None
    parts: str | list[Words | Picture] = ""
    bias: dict[str, Annotated[float, msgspec.Meta(ge=-1, le=1)]] = {}
    stop: Annotated[str | list[str], msgspec.Meta(description="a stop text or several")] = ""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("secret", "The body must be an object."),
        ({"count": "secret"}, 'The field "count" must be a whole number from 1 to 5.'),
        ({"side": "secret"}, 'The field "side" must be one of left, right.'),
        ({"stop": 5}, 'The field "stop" must be a stop text or several.'),
        ({"bias": {"secret": float("nan")}}, 'The field "bias[...]" must be a number from -1 to 1.'),
        ({"parts": [{"type": "secret"}]}, 'The field "parts[0].type" must be text, or image.'),
        ({"parts": [{"type": "image"}]}, 'The field "parts[0].url" is missing. It must be a text.'),
        ({"parts": [{"type": "text", "text": "secret"}]}, '"parts[0].text" must be a text of up to 3 characters.'),
        ({"parts": [{"type": "text", "texts": 1}]}, "There is no field 'texts' here. Correct it to 'text'"),
        ({"zebra": 1}, "These are known: count, side, parts, bias, stop."),
        ({"side": "\ud800"}, "half of a surrogate pair"),
    ],
)
def test_a_refusal_says_what_the_field_takes(body, message):
    with pytest.raises(InferenceError) as refusal:
        convert(body, Body)
    assert message in refusal.value.message
    assert "secret" not in refusal.value.message


def test_a_null_is_left_out_and_a_query_may_hold_texts():
    assert convert({"count": None, "unknown": None}, Body) == Body()
    assert convert({"count": "3"}, Body, strict=False) == Body(count=3)
