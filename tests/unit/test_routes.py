"""A protocol is one module: what it declares is served, limited, keyed and documented, with no other edit."""

import math
import sys

import openapi_spec_validator
import pytest

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server import protocols
from sagemaker_hf_inference.server.routes import Api, openapi_document, routes_of
from sagemaker_hf_inference.testing import Client
from tests.support.models import with_script

SCRIPT = "def load_fn(model_dir): pass\ndef predict_fn(data, model): return data['inputs'].upper()"
TOY = """
import msgspec

from sagemaker_hf_inference.server.calls import Body, reply_from
from sagemaker_hf_inference.server.calls import invocation, listed
from sagemaker_hf_inference.server.routes import ErrorBody, Route

class Words(Body):
    words: list[str]

    def translate(self, settings):
        return [invocation(word, {}) for word in listed(self.words, settings)]

class Shouts(msgspec.Struct):
    shouts: list[str]

class Oops(ErrorBody):
    prefix = "/toy/"
    oops: str

    @classmethod
    def of(cls, error):
        return cls(error.message)

@Route("POST", "/toy/shout", "Shout words", Words, Shouts, Oops, per_model=True)
async def shout(call):
    call.choose()
    return await reply_from(await call.invoke_all(await call.read(Words.translate)), Shouts)
"""
KEY = {"authorization": "Bearer k"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("protocol")).joinpath("toy.py").write_text(TOY)
    env = {"SAGEMAKER_HF_API_KEY": "k", "MMS_MAX_REQUEST_SIZE": 1000, "SAGEMAKER_HF_MAX_INPUTS": 3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(protocols, "__path__", [*protocols.__path__, str(folder)])
        with Client(with_script(tmp_path_factory.mktemp("model"), SCRIPT), env=env) as client:
            yield client
    sys.modules.pop(f"{protocols.__name__}.toy", None)


@pytest.mark.parametrize("path", ["/toy/shout", "/models/model/toy/shout"])
def test_it_is_served_behind_the_key(client, path):
    body = b'\xef\xbb\xbf{"words": ["a", "b"], "volume": null}'
    assert client.request("POST", path, body, headers=KEY).json() == {"shouts": ["A", "B"]}
    refusal = client.request("POST", path, body)
    assert (refusal.status_code, list(refusal.json())) == (401, ["oops"])


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/toy/shout", {"words": ["a", 12345]}, 400, '"words[1]" must be a text'),
        ("/toy/shout", {"wordz": ["12345"]}, 400, "Correct it to 'words'"),
        ("/toy/shout", {"words": ["12345" * 200]}, 413, "MMS_MAX_REQUEST_SIZE"),
        ("/toy/shout", {"words": ["12345"] * 4}, 413, "SAGEMAKER_HF_MAX_INPUTS"),
        ("/toy/whisper", {}, 404, "There is no POST /toy/whisper"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_it_is_limited_and_refuses_in_its_own_shape(client, path, body, status, words):
    refusal = client.request("POST", path, body, headers=KEY)
    assert refusal.status_code == status
    assert words in refusal.json()["oops"] and "12345" not in refusal.text


def test_only_probes_and_the_page_need_no_key(client):
    paths = ["/", "/ping", "/health", "/v2/health/ready", "/info", "/models/model/health", "/v2/models/model/ready"]
    paths += ["/models/{model:model_name}/health", "/v2/models/{name}/ready"]  # a pattern is not itself an open path
    assert [client.request("GET", path).status_code for path in paths] == [200] * 4 + [401] * 5


def test_it_is_documented(client):
    document = client.request("GET", "/openapi.json", headers=KEY).json()
    openapi_spec_validator.validate(document)
    operation = document["paths"]["/toy/shout"]["post"]

    def fields(part):
        name = part["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        return list(document["components"]["schemas"][name]["properties"])

    parts = [operation["requestBody"], *operation["responses"].values()]
    assert (operation["summary"], list(map(fields, parts))) == ("Shout words", [["words"], ["shouts"], ["oops"]])


@pytest.mark.parametrize("padding", [0, 2**17], ids=["in the front", "in a helper process"])
def test_bodies_as_people_write_them_are_read(tmp_path, padding):
    text = "a" + " " * padding
    script = (
        "def load_fn(model_dir): pass\ndef predict_fn(data, model): return {'text': str(data), 'embeddings': [[1]]}"
    )
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'.format
    form = part("file", text) + part("temperature", ".5") + part("language", "") + "--b--\r\n"
    tensor = {"name": "TEXT", "datatype": "BYTES", "shape": [1], "data": [text], "parameters": None}
    with Client(with_script(tmp_path, script)) as client:
        headers = {"content-type": "multipart/form-data; boundary=b"}
        assert "{'temperature': 0.5}" in client.request("POST", "/v1/audio/transcriptions", form, headers=headers).text
        for path, body, words in [
            ("/v1/embeddings", {"input": text, "encoding_format": "", "dimensions": None}, '"embedding":[1.0]'),
            ("/v2/models/model/infer", {"inputs": [tensor], "parameters": [], "outputs": None}, f"'inputs': '{text}'"),
            ("/embed", {"inputs": text, "parameters": {"truncate": None}}, "[[1.0]]"),
            ("/v1/models/model:predict", {"instances": [text], "inputs": None, "parameters": {"x": math.nan}}, "nan"),
        ]:
            reply = client.request("POST", path, body)
            assert (reply.status_code, words in reply.text) == (200, True), reply


@pytest.mark.parametrize(("api", "field"), [(Api.SERVING, "precision"), (Api.MANAGEMENT, "initial_workers")])
def test_the_routes_that_load_models_are_documented(api, field):
    settings = Settings(multi_model=True)
    openapi_spec_validator.validate(document := openapi_document(routes_of(api, settings), {}, settings))
    reference = document["paths"]["/models"]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    assert field in document["components"]["schemas"][reference.rpartition("/")[2]]["properties"]


ENDLESS_REFUSAL = """
closed = []

def postprocess_fn(prediction, accept, context):
    context.set_response_status(400)
    try:
        while True:
            yield b"x" * 2**16
    finally:
        closed.append(True)
"""


def test_a_stream_that_boto3_gets_as_an_error_frees_its_worker(tmp_path):
    with Client(with_script(tmp_path, SCRIPT + ENDLESS_REFUSAL)) as client:
        answer = client.request("POST", "/endpoints/any/invocations-response-stream", {"inputs": "a"})
        assert (answer.status_code, answer.json()["OriginalStatusCode"]) == (424, 400)
        assert client.script.closed == [True]
