import psutil
import pytest

from tests.support.models import RANKING, with_script
from tests.support.servers import BIN, Server, eventually

SCRIPT = "import os, helper\ndef load_fn(model_dir): pass\ndef predict_fn(data, model): return helper.WORD, os.getpid()"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    base = tmp_path_factory.mktemp("ml")
    for word in ("one", "two"):
        with_script(with_script(base / "models" / word, SCRIPT), f"WORD = {word!r}", name="helper.py")
    with_script(base / "models/broken", "def load_fn(model_dir): raise OSError('no weights')")
    with_script(base / "models/greedy", "def load_fn(model_dir): raise MemoryError")
    with (with_script(base / "models/huge", SCRIPT) / "model.safetensors").open("wb") as sparse:
        sparse.truncate(psutil.virtual_memory().total)
    return base / "models"


@pytest.fixture(scope="module")
def server(server_kind, store):
    environ = {"SAGEMAKER_MULTI_MODEL": "true", "SAGEMAKER_BASE_DIR": store.parent, "SAGEMAKER_HF_SERVER": server_kind}
    with Server(None, command=[BIN / "serve"], **environ) as server:
        yield server


@pytest.fixture
def load(server, store):
    yield lambda name, folder: server.client.post("/models", json={"model_name": name, "url": str(store / folder)})
    for model in server.client.get("/models").json()["models"]:
        server.client.delete(f"/models/{model['modelName']}")


def test_scripts_that_share_a_module_name_run_side_by_side(server, load, store):
    assert [load(name, name).status_code for name in ("one", "two", "one")] == [200, 200, 409]
    assert [server.client.post(f"/models/{name}/invoke", json=[]).json()[0] for name in ("one", "two")] == [
        "one",
        "two",
    ]
    assert server.client.get("/models/two").json() == {"modelName": "two", "modelUrl": str(store / "two")}
    first = server.client.get("/models?limit=1").json()
    assert server.client.delete("/models/one").status_code == 200
    second = server.client.get("/models", params={"next_page_token": first["nextPageToken"]}).json()
    assert (first["models"][0]["modelName"], second) == ("one", {"models": [server.client.get("/models/two").json()]})


def test_an_unknown_field_or_a_folder_outside_the_store_is_refused(server, load, store, tmp_path):
    reply = server.client.post("/models", json={"model_name": "one", "url": str(store / "one"), "colour": "red"})
    assert (reply.status_code, "no field 'colour'" in reply.text) == (400, True)
    assert load("outside", with_script(tmp_path, "def load_fn(model_dir): return str")).status_code == 400
    assert server.client.get("/models").json() == {"models": []}


@pytest.mark.slow
def test_a_hub_model_with_its_own_task_script_and_precision(server, load, store):
    with_script(store / "best", "def postprocess_fn(prediction, accept): return prediction[0]['index']")
    fields = {"model_name": "rank", "url": RANKING, "task": "text-ranking", "code": "best/code", "engine": "torch"}
    assert "precision is 'int4'" in server.client.post("/models", json=fields | {"precision": "int4"}).text
    assert server.client.post("/models", json=fields, headers={"Origin": "https://a.example"}).status_code == 403
    assert server.client.post("/models", json=fields | {"precision": "fp32"}).status_code == 200
    asked = {"inputs": {"query": "Who makes honey?", "texts": ["The ferry is late.", "Bees make honey."]}}
    assert server.client.post("/models/rank/invoke", json=asked).json() == 1


def test_refusals_leave_the_server_healthy(server, load):
    load("one", "one")
    assert [load("other", folder).status_code for folder in ("absent", "broken", "greedy", "huge")] == [
        404,
        500,
        507,
        507,
    ]
    for method, path in [("GET", "/models/other"), ("DELETE", "/models/other"), ("POST", "/models/other/invoke")]:
        assert server.client.request(method, path).status_code == 404
    assert (server.ping(), load("other", "two").status_code) == (200, 200)


@pytest.mark.slow
def test_twenty_rounds_leak_nothing(server, load):
    front = psutil.Process(server.process.pid)

    def holdings():
        living = [one for one in front.children(recursive=True) if one.status() != psutil.STATUS_ZOMBIE]
        return (
            len(living),
            front.num_fds(),
            len(list(server.temp.rglob("*"))),
            server.client.get("/metrics").text.count("model="),
        )

    def one_round(number):
        assert load(f"m-{number}", "one").status_code == 200
        worker = psutil.Process(server.client.post(f"/models/m-{number}/invoke", json=[]).json()[1])
        assert server.client.delete(f"/models/m-{number}").status_code == 200
        assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE

    one_round(0)
    before, memory = holdings(), front.memory_info().rss
    for number in range(1, 21):
        one_round(number)
    eventually(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)), 10)
    assert front.memory_info().rss - memory < 5_000_000


def test_a_single_model_server_loads_no_other(serve, store):
    server = serve(store / "one", "--workers", 1)
    assert server.client.post("/models", json={"model_name": "two", "url": str(store / "two")}).status_code == 404
