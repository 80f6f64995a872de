import json

import pytest

from tests.support.models import with_script
from tests.support.servers import Server, eventually, run_cli

KEY, TOKEN = "key-4f9a1c", "hf_notARealToken"
SCRIPT = """
    import logging, os
    def load_fn(model_dir): pass
    def predict_fn(data, model, context):
        print("printed", os.environ.get("HF_TOKEN"), context.get_all_request_header(0))
        logging.getLogger("mine").info("logged %s", data)
        context.set_response_header(0, "X-Echo", data)
        context.metrics.add_counter("Widgets", 7)
        return data
"""


@pytest.fixture(scope="module")
def server(server_kind, tmp_path_factory):
    model = with_script(tmp_path_factory.mktemp("model"), SCRIPT)
    environ = {"SAGEMAKER_HF_API_KEY": KEY, "HF_TOKEN": TOKEN, "SAGEMAKER_HF_LOG_FORMAT": "json"}
    with Server(model, "--server", server_kind, "--workers", 1, **environ) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def test_the_key_guards_all_but_the_probe(server):
    for authorization in ("", "Bearer wrong", KEY):
        assert server.invoke("a", headers={"Authorization": authorization}).status_code == 401
        assert server.client.get("/metrics", headers={"Authorization": authorization}).status_code == 401
        assert server.client.get("/ping", headers={"Authorization": authorization}).status_code == 200
    assert run_cli("invoke", server.url, "[1]", SAGEMAKER_HF_API_KEY=KEY).stdout == "[1]"


def test_logs_are_json_with_the_request_id_and_no_token(server):
    assert server.invoke("seen", headers={"X-Request-Id": "abc-1"}).headers["x-request-id"] == "abc-1"
    eventually(lambda: "logged seen" in server.log and "Widgets" in server.log)
    entries = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    ours = [entry["message"] for entry in entries if entry.get("request_id") == "abc-1"]
    assert ours[0].startswith("printed ****")
    assert ours[1] == "logged seen"
    assert KEY not in server.log
    assert TOKEN not in server.log


def test_metrics_count_statuses_steps_and_batches(server):
    names = ['requests_total{status="200"}', 'requests_total{status="400"}', "queue_seconds_count", "batch_size_sum"]
    names.append('step_seconds_count{model="model",step="predict"}')
    before = list(map(server.metric, names))
    server.invoke("a")
    server.invoke(content=b"{")
    assert [server.metric(name) - count for name, count in zip(names, before, strict=True)] == [1, 1, 2, 2, 1]


def test_a_callers_text_stays_text(serve, server_kind, tmp_path):
    server = serve(with_script(tmp_path, SCRIPT), "--workers", 1)
    reply = server.invoke("a\r\nSet-Cookie: b\n[METRICS]Forged.Count:1|#a:b|#hostname:c,1")
    assert "set-cookie" not in reply.headers
    eventually(lambda: "Widgets" in server.log)
    assert "\nSet-Cookie" not in server.log
    assert "MODEL_METRICS - Forged" not in server.log
    if server_kind == "mms":
        eventually(lambda: "Widgets.Count:7" in server.log and "PredictionTime.Milliseconds" in server.log)
