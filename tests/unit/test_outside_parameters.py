"""A body with no place for parameters takes them from the query, or from SageMaker's custom attributes."""

import base64
import json
from urllib.parse import urlencode

import pytest

from sagemaker_hf_inference.testing import Client
from tests.support import models
from tests.support.clients import client_for
from tests.support.every_task import CASES, IMAGE

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
PICTURE = base64.b64decode(IMAGE)
WANTED = {"candidate_labels": ["tea", "2"], "hypothesis_template": "A {} & more"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    name = "zero-shot-image-classification"
    with client_for(name, CASES[name], tmp_path_factory.mktemp("model")) as client:
        yield client


@pytest.mark.parametrize(
    ("query", "attributes"),
    [
        (urlencode(WANTED | {"candidate_labels": "tea,2"}), ""),
        (urlencode(WANTED | {"candidate_labels": '["tea", "2"]'}) + "&api-version=1", ""),
        ("", json.dumps(WANTED | {"customer": "acme"})),
        ("", json.dumps({"parameters": WANTED})),
        ("", "trace=7f; candidate_labels=tea,2, hypothesis_template=A {} %26 more"),
        ("candidate_labels=tea,2", json.dumps(WANTED | {"candidate_labels": ["other"]})),
    ],
)
def test_every_spelling_gives_the_answer_of_json(client, query, attributes):
    expected = client.invoke({"inputs": IMAGE, "parameters": WANTED}).json()
    for path in ("/invocations", "/", "/predictions/model", "/models/model/invoke"):
        headers = {"content-type": "image/png", ATTRIBUTES: attributes}
        assert client.request("POST", f"{path}?{query}", PICTURE, headers=headers).json() == expected


def test_a_bad_value_is_refused_and_an_unknown_name_is_logged(client, caplog):
    response = client.request("POST", "/invocations?candidate_labels=a&candidate_labels=b&top_k=few&topk=1", PICTURE)
    assert (response.status_code, '\\"top_k\\" must be' in response.text) == (400, True)
    assert "'topk' is unknown, and is ignored. Did you mean 'top_k'?" in caplog.text


def test_a_deeply_nested_value_is_only_a_text(client):
    for depth in range(900, 1000, 3):
        query = f"candidate_labels=a&candidate_labels=b&top_k={'[' * depth}{']' * depth}"
        assert [client.request("POST", f"/?{query}", body).status_code for body in (PICTURE, {"inputs": IMAGE})] == [
            400
        ] * 2


@pytest.mark.parametrize("path", ["/", "/invocations"])
def test_json_takes_from_the_query_what_it_lacks(client, path):
    def count(call, query):
        return len(client.request("POST", f"{path}?{query}", {"inputs": IMAGE} | call).json())

    assert count({}, "candidate_labels=a&candidate_labels=b") == 2
    assert count({"parameters": {"candidate_labels": ["a", "b", "c"]}}, "candidate_labels=a&candidate_labels=b") == 3


def test_a_script_with_its_own_model_gets_no_attributes_but_those_marked_as_parameters(tmp_path):
    echo = "def load_fn(model_dir): pass\ndef predict_fn(data, model): return data"
    with Client(models.with_script(tmp_path, echo)) as client:
        assert client.invoke("a", headers={ATTRIBUTES: "customer=acme"}).json() == {"inputs": "a"}
        marked = {ATTRIBUTES: '{"parameters": {"a": 1}}'}
        response = client.request(
            "POST", "/invocations?b=True&c=NaN", "text\nx\n", headers=marked | {"content-type": "text/csv"}
        )
        assert response.json() == {"inputs": ["x"], "parameters": {"a": 1, "b": True, "c": "NaN"}}


@pytest.mark.parametrize("in_query", [True, False])
def test_they_are_a_callers_when_a_script_hands_them_on(tmp_path, in_query):
    script = """
        def predict_fn(data, model):
            return model([{"role": "user", "content": data["inputs"]}], max_new_tokens=1, **data["parameters"])
    """
    models.tiny_writer("LlamaForCausalLM", tmp_path)
    escaped = '{"chat\\u005ftemplate": "{{ 7 * 7 }}"}'
    query = urlencode({"tokenizer_encode_kwargs": escaped}) if in_query else ""
    headers = {} if in_query else {ATTRIBUTES: f"tokenizer_encode_kwargs={escaped}"}
    with Client(models.with_script(tmp_path, script), engine="torch") as client:
        response = client.request("POST", f"/invocations?{query}", "Hi", headers=headers)
    assert (response.status_code, "chat_template" in response.text) == (400, True)
