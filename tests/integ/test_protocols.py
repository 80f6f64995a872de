"""Other systems' clients, against one real classifier on both servers."""

import json

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given

from tests.support import models
from tests.support.servers import Server, free_port
from tests.support.services import close_to
from tests.support.tensors import malformed

TEXTS = ["A fine evening.", "The lift was broken."]
KEY = {"Authorization": "Bearer sesame"}
LIMIT = 20_000


@pytest.fixture(scope="module")
def server(server_kind):
    second = free_port()
    flags = ["--server", server_kind, "--name", "mood", "--port", "{port}", "--port", second]
    with Server(models.SENTIMENT, *flags, SAGEMAKER_HF_API_KEY="sesame", MMS_MAX_REQUEST_SIZE=LIMIT) as server:
        server.client.headers.update(KEY)
        server.second_port = second
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return close_to([server.invoke({"inputs": text}).json() for text in TEXTS])


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient(server, expected, binary):
    client = triton.InferenceServerClient(f"127.0.0.1:{server.second_port}")
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("mood", "1", KEY)
    assert not client.is_model_ready("mood", "2", KEY)
    assert client.get_model_metadata("mood", headers=KEY)["inputs"] == [
        {"name": "TEXT", "datatype": "BYTES", "shape": [-1]}
    ]
    assert client.get_model_config("mood", headers=KEY)["output"][0]["data_type"] == "TYPE_STRING"
    text = triton.InferInput("TEXT", [2], "BYTES").set_data_from_numpy(np.array(TEXTS, object), binary)
    wanted = [triton.InferRequestedOutput("PREDICTION", binary)]
    result = client.infer(
        "mood", [text], "1", wanted, "id-7", priority=1, headers=dict(KEY), request_compression_algorithm="deflate"
    )
    assert [json.loads(answer) for answer in result.as_numpy("PREDICTION")] == expected
    assert result.get_response()["id"] == "id-7"


@given(case=malformed())
def test_a_malformed_binary_tensor_is_always_a_400(server, case):
    head = json.dumps({"inputs": [case[0]]}).encode()
    reply = server.client.post(
        "/v2/models/mood/infer", content=head + case[1], headers={"Inference-Header-Content-Length": str(len(head))}
    )
    assert (reply.status_code, list(reply.json())) == (400, ["error"])


def test_torchserve_takes_files_forms_and_json(server, expected):
    ways = [
        {"content": TEXTS[0]},
        {"json": {"inputs": TEXTS[0]}},
        {"files": {"data": TEXTS[0].encode()}},
        {"data": {"data": TEXTS[0]}},
    ]
    assert [server.client.put("/predictions/mood/1.0", **way).json() for way in ways] == [expected[0]] * 4


def test_tf_serving_in_rows_and_columns(server, expected):
    def predict(**call):
        return server.client.post("/v1/models/mood/versions/1:predict", json=call).json()

    assert predict(instances=[TEXTS[0], {"b64": "VGhlIGxpZnQgd2FzIGJyb2tlbi4="}]) == {"predictions": expected}
    assert predict(inputs={"text": TEXTS}) == {"outputs": expected}
    columns = dict(models.tokenizer()([TEXTS[0], TEXTS[1] + " " * 3], padding=True, return_token_type_ids=False))
    logits = predict(inputs=columns)["outputs"]
    assert predict(
        instances=[dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    ) == close_to({"predictions": logits})
    scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert scores.max(1).tolist() == [answer[0]["score"] for answer in expected]
    assert "Input 1" in predict(instances=[[101], [101, 99999]])["error"]
    assert server.client.get("/v1/models/mood").json()["model_version_status"][0]["state"] == "AVAILABLE"
    signature = server.client.get("/v1/models/mood/metadata").json()["metadata"]["signature_def"]["signature_def"][
        "serving_default"
    ]
    assert (list(signature["inputs"]), list(signature["outputs"])) == (["input_ids", "attention_mask"], ["logits"])


@pytest.mark.parametrize(
    ("path", "message_of"),
    [
        ("/v2/models/mood/infer", lambda body: body["error"]),
        ("/v1/models/mood:predict", lambda body: body["error"]),
        ("/predictions/mood", lambda body: body["message"]),
        ("/v1/embeddings", lambda body: body["error"]["message"]),
        ("/v1/chat/completions", lambda body: body["error"]["message"]),
    ],
)
def test_the_key_and_the_limits_hold_in_each_protocols_shape(server, path, message_of):
    replies = [httpx.post(server.url + path, json={}, trust_env=False)]
    replies += [server.client.post(path, content=body) for body in (b" " * (LIMIT + 1), b"[" * 5000)]
    assert [reply.status_code for reply in replies] == [401, 413, 400]
    for reply, word in zip(replies, ["Bearer", "MMS_MAX_REQUEST_SIZE", "MAX_JSON_DEPTH"], strict=True):
        assert word in message_of(reply.json())


def test_a_classifier_says_that_it_neither_embeds_nor_writes(server):
    assert "sentence-embeddings" in server.client.post("/v1/embeddings", json={"input": "a"}).text
    assert server.client.post("/v1/completions", json={"prompt": "a"}).status_code == 400
