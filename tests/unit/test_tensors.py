import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagemaker_hf_inference.codecs.tensors import Tensor, read_tensors
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings
from tests.support.tensors import described, malformed


@given(st.lists(st.text(max_size=8), min_size=1, max_size=5))
def test_texts_survive_the_binary_form(texts):
    data = Tensor([len(texts)], texts).to_bytes()
    assert read_tensors([described([len(texts)], len(data))], data, Settings())["TEXT"].values == texts


@given(malformed())
def test_a_malformed_tensor_is_refused(case):
    with pytest.raises(InferenceError) as refusal:
        read_tensors([case[0]], case[1], Settings())
    assert refusal.value.status == 400
