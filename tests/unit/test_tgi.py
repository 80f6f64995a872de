"""What the clients of Text Generation Inference send works on each route that they use."""

import json

import pytest

from sagemaker_hf_inference.testing import Client
from tests.support import models, scripted

ROUTES = ["/", "/generate", "/invocations"]


def text_from(client, path, **parameters):
    answer = client.request("POST", path, {"inputs": "translate English to German: Hello", "parameters": parameters})
    assert answer.status_code == 200, answer
    return (answer.json() if path == "/generate" else answer.json()[0])["generated_text"]


def test_only_the_new_text_of_an_encoder_decoder():
    with Client(models.from_hub("google-t5/t5-small"), task="text2text-generation", engine="torch") as client:
        assert [text_from(client, path, return_full_text=False) for path in ROUTES] == ["Hallo"] * 3
        refused = client.invoke({"inputs": "Hello", "parameters": {"return_full_text": True}})
        assert (refused.status_code, "does not continue" in refused.text) == (400, True)


@pytest.mark.parametrize(
    "grammar", [{"type": "json_object"}, {"type": "json_object", "value": {"type": "object"}}], ids=range(2)
)
def test_the_grammar_json_object(tmp_path, grammar):
    with scripted.speaker(tmp_path) as model:
        for path in ROUTES:
            model.says('{"a": 1} and more')
            assert json.loads(text_from(model.client, path, grammar=grammar, return_full_text=False)) == {"a": 1}
