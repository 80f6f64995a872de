"""A real model behind both servers."""

import gzip
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SENTIMENT, from_hub, with_script
from tests.support.servers import BIN, Server, eventually, free_port, run_cli
from tests.support.services import close_to

GOOD, BAD = "A fine evening.", "The lift was broken and the stairs were filthy."


@pytest.fixture(scope="module")
def server(server_kind):
    with Server(SENTIMENT, "--server", server_kind) as server:
        yield server


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_ping(server, method):
    assert server.client.request(method, "/ping").json() == {"status": "Healthy"}


def test_start_up_says_who_runs_each_step(server):
    assert "Step predict: the default" in server.log
    assert "Task: text-classification, on onnx" in server.log


def test_concurrent_callers_each_get_their_own_answer(server):
    inputs = [7 if n % 5 == 0 else (GOOD if n % 2 else BAD) + " Really." * n for n in range(40)]
    alone = [server.invoke({"inputs": one}).json() for one in inputs]
    with ThreadPoolExecutor(20) as pool:
        together = list(pool.map(lambda one: server.invoke({"inputs": one}).json(), inputs))
    assert together == close_to(alone)
    assert (alone[0]["code"], alone[1][0]["label"], alone[2][0]["label"]) == (400, "POSITIVE", "NEGATIVE")


def test_csv_answer_and_truncation_header(server):
    reply = server.invoke({"inputs": BAD * 100, "parameters": {"truncation": True}}, headers={"Accept": "text/csv"})
    assert reply.text.startswith("label,score\r\nNEGATIVE,")
    assert reply.headers["x-input-truncated"] == "true"
    assert reply.headers["x-amzn-sagemaker-custom-attributes"] == "truncated_inputs=0"


def test_a_compressed_body(server):
    reply = server.invoke(
        content=gzip.compress(GOOD.encode()), headers={"Content-Type": "text/plain", "Content-Encoding": "gzip"}
    )
    assert reply.json()[0]["label"] == "POSITIVE"


def test_unknown_routes_have_the_usual_error_body(server):
    assert server.client.post("/classify").json()["type"] == "ResourceNotFoundException"
    assert server.client.get("/invocations").json()["code"] == 405


def test_invoke_calls_a_running_server(server):
    assert '"POSITIVE"' in run_cli("invoke", server.url, GOOD).stdout
    refused = run_cli("invoke", server.url, '{"inputs": 7}')
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "status 400" in refused.stderr


def test_requests_that_wait_together_are_batched(serve, tmp_path):
    source = """
        import time
        def load_fn(model_dir): pass
        def predict_batch_fn(batch, model):
            time.sleep(0.3)
            return [[data, len(batch)] for data in batch]
    """
    server = serve(with_script(tmp_path, source), "--workers", 1)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: server.invoke([n]).json(), range(8)))
    assert [data for data, _ in answers] == [[n] for n in range(8)]
    assert max(size for _, size in answers) > 1


def test_a_failed_load_exits_with_its_traceback(serve, tmp_path):
    server = serve(with_script(tmp_path, "def load_fn(model_dir):\n    raise OSError('no weights')"), wait=False)
    eventually(lambda: server.ping() == 200 or server.process.poll() is not None)
    assert server.process.poll() == 1
    assert 'inference.py", line 2, in load_fn' in server.log
    assert "OSError: no weights" in server.log


def test_the_container_command_serves_the_mounted_model(server_kind, tmp_path):
    with_script(tmp_path / "model", "def load_fn(model_dir): return str.upper")
    with Server(None, command=[BIN / "serve"], SAGEMAKER_BASE_DIR=tmp_path, SAGEMAKER_HF_SERVER=server_kind) as server:
        assert server.invoke({"inputs": "abc"}).json() == "ABC"


def test_mms_without_java_says_so(tmp_path):
    pytest.importorskip("mms")
    result = run_cli("serve", tmp_path, "--server", "mms", "--port", free_port(), JAVA_HOME=str(tmp_path))
    assert result.returncode == 1
    assert "needs a Java runtime" in result.stderr


def test_check_and_invoke_need_no_server(tmp_path):
    model = with_script(tmp_path, "print('noise')\ndef output_fn(p, accept): return p[0]['label']", from_hub(SENTIMENT))
    findings, patches = run_cli("check", model, "--patches").stdout.split("\n\n")
    report = dict(line.split(maxsplit=1) for line in findings.splitlines())
    assert report["Patches"].startswith(f"{len(re.findall('(?m)^applied', patches))} applied")
    assert re.search(r"applied +guard +all +transformers.pipelines.base:Pipeline.__call__\n +Checks the", patches)
    assert (report["Postprocess"], report["Task"], report["Engine"][:4]) == ("output_fn", "text-classification", "onnx")
    assert run_cli("invoke", model, stdin=GOOD).stdout == "POSITIVE"
