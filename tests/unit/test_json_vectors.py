"""Vectors take a quicker way to JSON, and come out with the same values."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.errors import InferenceError


@given(st.floats(allow_nan=False, allow_infinity=False), st.text(st.characters(), max_size=3))
def test_every_float_and_name_is_read_back_exactly(number, name):
    value = {name: [[number] * 40]}
    assert repr(json.loads(write_json(value))) == repr(value)


@pytest.mark.parametrize("number", ["nan", "inf"])
def test_what_json_lacks_is_still_refused(number):
    with pytest.raises(InferenceError, match="cannot be written"):
        write_json([0.5] * 40 + [float(number)])
