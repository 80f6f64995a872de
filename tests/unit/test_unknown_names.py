"""What is ignored is named in the log, once, and the request still gets its answer."""

import pytest

from sagemaker_hf_inference.core import validation
from sagemaker_hf_inference.core.settings import warn_of_unknown_variables
from tests.support import models
from tests.support.every_task import CASES, load_case


@pytest.fixture(autouse=True)
def nothing_warned_of(monkeypatch):
    monkeypatch.setattr(validation, "_warned", set())


def test_a_variable_gets_the_name_that_was_meant(caplog):
    warn_of_unknown_variables(["SAGEMAKER_HF_WORKERS", "SAGEMAKER_REGION"])
    assert not caplog.text
    warn_of_unknown_variables(["SAGEMAKER_HF_PRECISON", "SAGEMAKER_HF_MODEL_ID", "SAGEMAKER_HF_XYZZY"])
    advice = [message.partition("ignored. ")[2] for message in caplog.messages]
    assert advice[:2] == ["Did you mean SAGEMAKER_HF_PRECISION?", "Did you mean HF_MODEL_ID?"]
    assert "lists the settings" in advice[2]


def test_fields_of_a_request_and_of_an_input(load, tmp_path, caplog):
    service, inputs = load_case(load, "question-answering", tmp_path), CASES["question-answering"].inputs
    expected = service.send({"inputs": inputs, "parameters": {}}).body
    assert "ignored" not in caplog.text
    for _ in range(2):
        assert service.send({"inputs": inputs | {"page": 2}, "id": 7}).body == expected
    assert caplog.text.count("In a request, the field 'id' is unknown, and is ignored") == 1
    assert caplog.text.count("In an input, the field 'page'") == 1
    service.send({"inputs": inputs, **{f"field {number}": 1 for number in range(999)}})
    assert caplog.text.count("is unknown") == 100


def test_a_hook_may_read_any_field(load, tmp_path, caplog):
    script = "def predict_fn(data, model): return data['tier']"
    service = load_case(load, "text-classification", models.with_script(tmp_path, script))
    assert (service.send({"inputs": "a", "tier": 1}).body, "ignored" in caplog.text) == (b"1", False)
