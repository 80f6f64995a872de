import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.telemetry import open_exporter
from tests.support.models import with_script
from tests.support.servers import Server, eventually, needs_mms, run_cli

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


@needs_mms
@pytest.mark.parametrize("server_kind", ["mms"], scope="session")
def test_requests_that_follow_one_another_share_a_trip_through_mms(serve, tmp_path):
    script = """
        import time
        def load_fn(model_dir): pass
        def predict_fn(data, model):
            time.sleep(0.02)
            return data
    """
    server = serve(with_script(tmp_path, script), "--workers", 1)

    def trips():
        return server.log.count("POST /predictions/")

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda number: server.invoke(number).json(), range(40)))
    assert answers == list(range(40))
    eventually(lambda: trips() and server.log.count("PredictionTime.Milliseconds") == 40)
    before = trips()
    assert before < 10
    assert server.invoke("later").json() == "later"
    eventually(lambda: trips() > before)


TROUBLED = """
    import time
    from sagemaker_hf_inference import InferenceError
    def load_fn(model_dir): pass
    def predict_fn(data, model):
        if data == "refuse": raise InferenceError("Not on Sundays.", 422)
        if data == "fail": raise OSError("no disk")
        if data == "slow": time.sleep(0.3)
        return data
    def postprocess_fn(prediction, accept):
        def pieces():
            yield "a"
            raise KeyError("b")
        return pieces() if prediction == "break" else prediction
"""
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def collector():
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            for resource in sent.resource_spans:
                self.server.services |= {one.key: one.value.string_value for one in resource.resource.attributes}
                self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.spans, server.services = [], {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def troubled(server_kind, collector, tmp_path_factory):
    environ = {
        "SAGEMAKER_HF_SLOW_REQUEST_SECONDS": 0.29,
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_SERVICE_NAME": "tickets",
        "OTEL_BSP_SCHEDULE_DELAY": 20,
    }
    model = with_script(tmp_path_factory.mktemp("model"), TROUBLED)
    with Server(model, "--server", server_kind, "--workers", 1, **environ) as server:
        yield server


def test_a_slow_request_shows_where_its_time_went(troubled):
    before = troubled.metric("request_seconds_sum")
    timing = troubled.invoke("slow", headers={"X-Request-Id": "snail"}).headers["server-timing"]
    spent = {name: float(value) for name, value in (part.split(";dur=") for part in timing.split(", "))}
    assert list(spent) == ["queue", "preprocess", "predict", "postprocess", "total"]
    assert 300 <= spent["predict"] <= spent["total"]
    eventually(lambda: "[snail] Slow request: POST '/invocations' on 'model' gave 200" in troubled.log)
    assert troubled.metric("request_seconds_sum") - before >= 0.3
    assert "server-timing" not in troubled.client.get("/ping").headers


def test_exceptions_are_counted_and_only_unforeseen_ones_have_a_traceback(troubled):
    assert troubled.invoke("refuse").status_code == 422
    eventually(lambda: "predict_fn refused the request with 422: Not on Sundays." in troubled.log)
    assert "Traceback" not in troubled.log
    assert [troubled.invoke("fail").status_code for _ in range(2)] == [500, 500]
    eventually(lambda: "OSError: no disk" in troubled.log and "Traceback" in troubled.log)
    with pytest.raises(httpx.RemoteProtocolError):
        troubled.invoke("break")
    kinds = [("predict_fn", "InferenceError"), ("predict_fn", "OSError"), ("postprocess_fn", "KeyError")]
    series = [f'hook_exceptions_total{{hook="{hook}",model="model",type="{kind}"}}' for hook, kind in kinds]
    assert list(map(troubled.metric, series)) == [1, 2, 1]


def test_spans_continue_the_callers_trace(troubled, collector):
    def spans_of(trace):
        return {span.name: span for span in collector.spans if span.trace_id.hex() == trace}

    troubled.client.post("/predictions/model", json="a", headers={"traceparent": f"00-{'1' * 32}-{PARENT}-00"})
    troubled.client.post("/predictions/model", json="slow", headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    eventually(lambda: len(spans_of(TRACE)) == 5)
    spans = spans_of(TRACE)
    whole, predict = spans.pop("POST /predictions/{name}"), spans["predict"]
    assert whole.parent_span_id.hex() == PARENT
    assert {name: span.parent_span_id for name, span in spans.items()} == dict.fromkeys(
        ["queue", "preprocess", "predict", "postprocess"], whole.span_id
    )
    assert whole.start_time_unix_nano < predict.start_time_unix_nano < predict.end_time_unix_nano - 0.3e9
    assert (collector.services["service.name"], spans_of("1" * 32)) == ("tickets", {})


@pytest.mark.parametrize(
    "environ", [{}, {"OTEL_SERVICE_NAME": "a"}, {"OTEL_EXPORTER_OTLP_ENDPOINT": "a", "OTEL_TRACES_EXPORTER": "none"}]
)
def test_without_a_collector_nothing_is_exported(environ):
    assert open_exporter(Settings.read(environ)) is None


def test_a_collector_without_the_extra_is_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    assert open_exporter(Settings(otlp_endpoint="http://127.0.0.1")) is None
    assert "needs the 'otel' extra" in caplog.text
