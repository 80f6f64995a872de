"""Adapters come and go on real servers, while workers die and models are reloaded."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import loras, models
from tests.support.servers import eventually
from tests.support.services import close_to

pytestmark = pytest.mark.slow

TEXT = "The ferry was late again."
SCRIPT = """
    import os, time
    def predict_fn(data, model, context):
        print("began with", context.adapter, flush=True)
        while "wait" in data and os.path.exists(data["wait"]): time.sleep(0.01)
        return {"scores": model(data["inputs"], top_k=None), "pid": os.getpid()}
"""


def test_adapters_outlast_workers_and_requests_outlast_adapters(serve, tmp_path):
    models.tiny("BertForSequenceClassification", base := tmp_path / "base")
    right = {}
    for seed, name in enumerate(["old", "new"]):
        folder = loras.train(base, tmp_path / "ml/adapters" / name, seed, [name, "b", "c"], task_type="SEQ_CLS")
        right[name] = close_to(loras.answers_of(base, folder, "text-classification", [TEXT], top_k=None)[0])
    server = serve(models.with_script(base, SCRIPT), "--workers", 1, SAGEMAKER_BASE_DIR=tmp_path / "ml")

    def ask(**more):
        return server.invoke({"inputs": TEXT, **more}, headers={"X-Amzn-SageMaker-Adapter-Identifier": "acme"})

    def add(name):
        return server.client.post("/adapters", json={"name": "acme", "src": str(tmp_path / "ml/adapters" / name)})

    assert ask().status_code == 404
    assert add("old").json()["adapter"]["engine"] == "onnx, fp32"  # on new workers, as none was expected
    compiles = server.log.count("Compiled in")

    (gate := tmp_path / "gate").touch()
    with ThreadPoolExecutor(2) as threads:
        running = threads.submit(ask, wait=str(gate))
        eventually(lambda: "began with acme" in server.log)
        queued = threads.submit(ask)
        eventually(lambda: server.metric("queue_length") == 1)
        assert server.client.delete("/adapters/acme").status_code == 200
        gate.unlink()
        assert running.result().json()["scores"] == queued.result().json()["scores"] == right["old"]
    assert ask().status_code == 404

    assert add("new").status_code == 200
    (tmp_path / "ml/adapters/new/adapter_model.safetensors").unlink()
    os.kill(killed := ask().json()["pid"], signal.SIGKILL)
    eventually(lambda: server.metric("worker_restarts_total") == 1)
    assert (answer := ask().json())["scores"] == right["new"] and answer["pid"] != killed
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: "Switched" in server.log)
    assert (reloaded := ask().json())["scores"] == right["new"] and reloaded["pid"] != answer["pid"]
    assert server.log.count("Compiled in") == compiles
