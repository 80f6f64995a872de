import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.protocols.open_inference import TEXT, read_call
from tests.support.tensors import described, malformed, packed


def texts_in(tensor, data):
    head = json.dumps({"inputs": [tensor]}).encode()
    return [json.loads(body)["inputs"] for body in read_call(head + data, len(head), TEXT, Settings())[0]]


@given(st.lists(st.text(max_size=8), min_size=1, max_size=5))
def test_texts_survive_the_binary_form(texts):
    assert texts_in(described([len(texts)], len(packed(texts))), packed(texts)) == texts


@given(malformed())
def test_a_malformed_tensor_is_refused(case):
    with pytest.raises(InferenceError) as refusal:
        texts_in(*case)
    assert refusal.value.status == 400
