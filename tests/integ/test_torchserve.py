"""Archives from the real torch-model-archiver, through the management API."""

import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import models
from tests.support.servers import Server, eventually, free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("torch-model-archiver"), reason="scripts/test installs the archiver"),
]

FUNCTION = """
def handle(data, context):
    if data is not None:
        return [f"{context.model_yaml_config['greeting']} {type(item['body']).__name__}" for item in data]
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory, traced):
    store = tmp_path_factory.mktemp("store")
    subprocess.run([models.EXAMPLES / "torchserve-paraphrase/archive.sh", traced[0], store], check=True)
    source = traced[0].with_name("original")
    (store / "plain.py").write_text(FUNCTION)
    (store / "plain.yaml").write_text("greeting: hello")
    extras = ",".join(str(file) for file in source.glob("*.json"))
    for flags in (
        ["--model-name", "plain", "--handler", "plain.py", "--config-file", "plain.yaml"],
        [
            "--model-name",
            "folder",
            "--handler",
            "text_classifier",
            "--serialized-file",
            source / "model.safetensors",
            "--extra-files",
            extras,
        ],
    ):
        subprocess.run(["torch-model-archiver", "--version", "1.0", *flags], cwd=store, check=True)
    with zipfile.ZipFile(store / "escapes.mar", "w") as archive:
        archive.writestr("../outside.py", "")
    return store


@pytest.fixture(scope="module")
def server(server_kind, store):
    ports = {"management": free_port(), "metrics": free_port()}
    flags = [
        "--server",
        server_kind,
        "--model-store",
        store,
        *(f"--{name}-port={port}" for name, port in ports.items()),
    ]
    with (
        Server(None, *flags) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{ports['management']}", timeout=200, trust_env=False) as manage,
    ):
        server.manage, server.metrics_url = manage, f"http://127.0.0.1:{ports['metrics']}/metrics"
        yield server


def test_six_callers_of_the_paraphrase_example_each_get_their_own_answer(server, traced):
    reply = server.manage.post("/models?url=paraphrase.mar&batch_size=6&initial_workers=4&max_batch_delay=5000")
    assert reply.json() == {"status": 'Model "paraphrase" Version: 1.0 registered with 4 initial workers'}
    pairs = [{"seq_0": f"Sentence {n}.", "seq_1": "Another. " * n} for n in range(1, 7)]
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda pair: server.client.post("/predictions/paraphrase", json=pair).json(), pairs))
    expected = traced[1]([{"text": pair["seq_0"], "text_pair": pair["seq_1"]} for pair in pairs], top_k=None)
    scores = [next(one["score"] for one in labels if one["label"] == "LABEL_1") for labels in expected]
    assert [answer["score"] for answer in answers] == pytest.approx(scores, abs=1e-3)
    (about,) = server.manage.get("/models/paraphrase").json()
    assert (about["batchSize"], about["maxBatchDelay"], [one["status"] for one in about["workers"]]) == (
        6,
        5000,
        ["READY"] * 4,
    )
    assert 'ready_workers{model="paraphrase"} 4' in httpx.get(server.metrics_url, trust_env=False).text
    assert server.manage.delete("/models/paraphrase/1.0").json() == {"status": 'Model "paraphrase" unregistered'}
    assert server.client.post("/predictions/paraphrase", json={}).status_code == 404


def test_a_function_handler_scaled_up_and_down(server):
    def predict(**body):
        return server.client.post("/predictions/plain", **body)

    assert "0 initial workers" in server.manage.post("/models?url=plain.mar").text
    assert (predict(json={}).status_code, server.manage.post("/models?url=plain.mar").status_code) == (503, 409)
    assert (
        server.manage.put("/models/plain?min_worker=2&synchronous=true").json()["status"]
        == "Workers scaled to 2 for model: plain"
    )
    assert [predict(json={}).text, predict(content=b"a").text] == ["hello dict", "hello bytearray"]
    assert server.manage.put("/models/plain?min_worker=1").status_code == 202

    def has_one_worker():
        assert predict(json={}).status_code == 200
        return len(server.manage.get("/models/plain").json()[0]["workers"]) == 1

    eventually(has_one_worker)

    def body_that_spans_a_scaling():
        yield b"a"
        eventually(lambda: server.manage.put("/models/plain?min_worker=2&synchronous=true").status_code == 200)
        yield b"b"

    assert predict(content=body_that_spans_a_scaling()).text == "hello bytearray"
    assert "plain" in [model["modelName"] for model in server.manage.get("/models").json()["models"]]


def test_an_archive_of_a_hugging_face_folder(server, traced):
    assert server.manage.post("/models?url=folder.mar&initial_workers=1").status_code == 200
    answer = server.client.put("/predictions/folder", content=b"Some text.").json()
    assert answer[0]["score"] == pytest.approx(traced[1]("Some text.")[0]["score"], abs=1e-3)


def test_only_the_store_is_loaded_from(server, store):
    urls = [
        f"../{store.name}/plain.mar",
        str(store / "plain.mar"),
        f"{server.url}/plain.mar",
        "escapes.mar",
        "absent.mar",
    ]
    assert [server.manage.post("/models", params={"url": url}).status_code for url in urls] == [400, 400, 400, 400, 404]
    assert server.client.post("/models?url=plain.mar").status_code == 404
