"""Workers and their GPUs, on both servers, with the driver's tool and CUDA faked."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models, reference
from tests.support.fake_driver import nvidia_smi
from tests.support.models import with_script
from tests.support.servers import BIN, Server, eventually
from tests.support.services import close_to

pytestmark = pytest.mark.slow

SCRIPT = """
    import os
    from sagemaker_hf_inference.engines import devices
    devices.is_usable = lambda may_fall_back: True
    AT_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]
    def load_fn(model_dir, context):
        os.makedirs(f"{os.environ['TMPDIR']}/sees {AT_IMPORT} as {context.system_properties['gpu_id']}", exist_ok=True)
    def predict_fn(data, model): return AT_IMPORT
"""


def test_each_worker_sees_only_its_own_gpu_from_the_scripts_first_line(serve, tmp_path):
    driver = nvidia_smi(tmp_path / "bin", [16_000] * 3)
    server = serve(with_script(tmp_path / "model", SCRIPT), CUDA_VISIBLE_DEVICES="2,1", **driver)
    eventually(lambda: {one.name for one in server.temp.rglob("sees *")} == {"sees 2 as 0", "sees 1 as 0"})


def test_batches_that_overlap_on_the_device_keep_their_own_answers(serve, tmp_path):
    models.tiny("BertForSequenceClassification", folder := tmp_path / "model")
    texts = [f"Text {number}" + " and more" * (number % 9) for number in range(120)]
    inputs = [texts * 3 if number == 60 else None if number % 25 == 7 else text for number, text in enumerate(texts)]
    pipeline = reference.pipeline("text-classification", folder)
    with_script(folder, "import pytest, tests.support.fake_cuda as fake\nfake.FakeCuda(pytest.MonkeyPatch())")
    server = serve(folder, PYTHONPATH=models.EXAMPLES.parent, **nvidia_smi(tmp_path / "bin", [16_000]))
    with ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(lambda one: server.invoke({"inputs": one}), inputs))
    assert "on cuda-graphs" in server.log
    assert [reply.json() if reply.status_code == 200 else reply.status_code for reply in replies] == [
        close_to(pipeline(one)) if one else 400 for one in inputs
    ]


def test_several_models_take_the_gpus_that_have_room(server_kind, tmp_path):
    for name in ("one", "two", "three"):
        with_script(tmp_path / "models" / name, SCRIPT)
    environ = {"SAGEMAKER_MULTI_MODEL": "true", "SAGEMAKER_BASE_DIR": tmp_path, "SAGEMAKER_HF_SERVER": server_kind}
    environ |= {"SAGEMAKER_MODEL_SERVER_WORKERS": 1} | nvidia_smi(tmp_path / "bin", [9000, 9000])
    with Server(None, command=[BIN / "serve"], **environ) as server:

        def load(name):
            return server.client.post("/models", json={"model_name": name, "url": str(tmp_path / "models" / name)})

        assert [load(name).status_code for name in ("one", "two")] == [200, 200]
        nvidia_smi(tmp_path / "bin", [100, 200])
        assert ((refusal := load("three")).status_code, "200 MiB are free" in refusal.text) == (507, True)
        assert [server.client.post(f"/models/{name}/invoke", json=[]).json() for name in ("one", "two")] == ["0", "1"]


@pytest.mark.parametrize("server_kind", ["native"])
def test_an_unusable_gpu_stops_a_server_that_may_not_fall_back(serve, tmp_path):
    folder = with_script(tmp_path / "model", "def load_fn(model_dir): pass\ndef predict_fn(data, model): pass")
    driver = nvidia_smi(tmp_path / "bin", [16_000] * 9)  # the last of which no real machine has
    server = serve(folder, wait=False, SAGEMAKER_HF_CPU_FALLBACK="false", CUDA_VISIBLE_DEVICES="8", **driver)
    assert (server.process.wait(120), "There is a GPU, but we cannot use it" in server.log) == (1, True)
