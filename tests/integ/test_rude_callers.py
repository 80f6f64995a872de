"""One caller cannot hold up the rest, nor get another's answer."""

import contextlib
import gzip
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.every_task import CASES
from tests.support.models import with_script
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

SCRIPT = """
    def load_fn(model_dir): pass
    def predict_fn(data, model): return data["inputs"]
    def postprocess_fn(prediction):
        if prediction == "endless":
            return endless()
        return "x" * 30_000_000 if prediction == "large" else {"length": len(prediction)}
    def endless():
        try:
            while True:
                yield "x" * 1000
        finally:
            print("the stream was closed")
"""
TEXTS = {"name": "TEXT", "datatype": "BYTES", "shape": [51], "data": ["a"] * 51}
LIMITS = {"SAGEMAKER_HF_STALL_SECONDS": 4, "SAGEMAKER_HF_QUEUE_BYTES": 12_000_000, "SAGEMAKER_HF_MAX_INPUTS": 50}


@pytest.fixture(scope="module")
def server(server_kind, tmp_path_factory):
    model = with_script(tmp_path_factory.mktemp("model"), SCRIPT)
    with Server(model, "--server", server_kind, "--workers", 1, **LIMITS) as server:
        yield server


@pytest.fixture
def connect(server):
    """Opens a connection and sends it the start of a request."""
    with contextlib.ExitStack() as stack:

        def send(data):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))
            connection.sendall(data)
            return connection

        yield send


def head(length):
    return b"POST /invocations HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % length


def asking(text):
    return head(len(body := json.dumps({"inputs": text}).encode())) + body


def rest_of(connection):
    """All that arrives until the server closes the connection."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(2**20):
            data += part
    return bytes(data)


@pytest.mark.parametrize(
    "data",
    [
        b"GET /ping HTTP/1.1\r\nX: " + b"a" * 30_000_000,
        b"GET /ping HTTP/1.1\r\nX: " + b"a" * 70_000 + b"\r\n\r\n",
        b"GET /ping HTTP/1.1\r\n" + b"X: a\r\n" * 20_000 + b"\r\n",
        b"GET /" + b"a" * 1_000_000,
    ],
    ids=["endless", "whole", "many", "path"],
)
def test_large_headers(server, connect, data):
    reply = rest_of(connect(data))
    assert (reply[:12], b"SAGEMAKER_HF_MAX_HEADER_BYTES" in reply) == (b"HTTP/1.1 431", True)
    assert server.invoke({"inputs": "a"}, headers={"Cookie": "a" * 60_000}).status_code == 200


def test_endless_trailers(connect):
    connection = connect(b"POST /invocations HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nX: ")
    with pytest.raises(ConnectionError):
        for _ in range(300):
            connection.sendall(b"a" * 100_000)


def test_stalled_requests_are_dropped_and_cost_others_nothing(server, connect):
    uploads = [connect(head(2_000_000) + b" " * 1_090_000) for _ in range(11)]
    headers, dribble = connect(b"POST /invocations HTTP/1.1\r\nX: "), connect(head(1000))
    assert server.invoke({"inputs": "abc"}).json() == {"length": 3}
    time.sleep(1)  # for the uploads to have arrived, as one that still moves would be refused in the large one's place
    eventually(lambda: server.invoke({"inputs": "a" * 5_000_000}).status_code == 200, 20)
    with contextlib.suppress(ConnectionError):
        for _ in range(30):
            dribble.sendall(b" ")
            time.sleep(0.2)
    for connection in (*uploads, headers):
        reply = rest_of(connection)
        assert (reply[:12], b"SAGEMAKER_HF_STALL_SECONDS" in reply) == (b"HTTP/1.1 408", True)
    assert server.metric('requests_total{status="408"}') == 12


def test_a_slow_caller_who_keeps_going_is_served(server, connect):
    data, receiving, received = asking("a" * 200_000), connect(asking("large")), 0
    receiving.recv(1, socket.MSG_PEEK)
    sending = connect(b"")
    for start in range(0, len(data), 20_000):
        sending.sendall(data[start : start + 20_000])
        received += len(receiving.recv(500_000, socket.MSG_WAITALL))
        time.sleep(0.6)
    assert sending.recv(100).startswith(b"HTTP/1.1 200")
    while received < 30_000_000:
        part = receiving.recv(2**20)
        assert part
        received += len(part)


def test_a_caller_who_stops_reading_is_dropped(server, connect):
    whole = connect(asking("large"))
    connect(asking("endless"))
    eventually(lambda: "the stream was closed" in server.log, 30)
    assert server.invoke({"inputs": "abc"}).json() == {"length": 3}
    front, port = psutil.Process(server.process.pid), whole.getsockname()[1]
    eventually(lambda: not any(one.raddr and one.raddr.port == port for one in front.net_connections("tcp")), 30)
    assert len(rest_of(whole)) < 30_000_000


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/v1/models/model:predict", {"json": {"instances": [[[]] * 1_000_000]}}),
        ("/predictions/model", {"files": {"data": b"a" * 1_000_000}}),
        ("/predictions/model", {"data": {"data": "é" * 1_000_000}}),
    ],
)
def test_a_large_body_is_parsed_outside_the_front(server, path, options):
    """With the helper processes stopped, the request waits and the front does not."""

    def helpers():
        return [one for one in psutil.Process(server.process.pid).children() if "anyio.to_process" in one.cmdline()]

    assert "1000000" in server.client.post(path, **options).text
    (helper,) = helpers()
    helper.suspend()
    with ThreadPoolExecutor(1) as threads:
        try:
            waiting = threads.submit(server.client.post, path, **options)
            time.sleep(1)
            assert (server.ping(), server.invoke({"inputs": "a"}).status_code, waiting.done()) == (200, 200, False)
        finally:
            helper.resume()
        assert "1000000" in waiting.result().text


@pytest.mark.parametrize(
    ("path", "call", "setting"),
    [
        ("/v1/models/model:predict", {"instances": ["a"] * 51}, "MAX_INPUTS"),
        ("/v1/models/model:predict", {"inputs": {"text": ["a"] * 51}}, "MAX_INPUTS"),
        ("/v2/models/model/infer", {"inputs": [TEXTS]}, "MAX_INPUTS"),
        ("/v1/embeddings", {"input": ["a"] * 51}, "MAX_INPUTS"),
        ("/v1/completions", {"prompt": "a", "n": 500}, "MAX_BEAMS"),
    ],
)
def test_other_protocols_have_the_same_limits(server, path, call, setting):
    reply = server.client.post(path, json=call)
    assert (reply.status_code, setting in reply.text) == (413, True)


def test_a_call_that_becomes_several_requests_has_one_budget(tmp_path):
    CASES["text-generation"].save(tmp_path)
    with Server(tmp_path, SAGEMAKER_HF_MAX_GENERATED_TOKENS=100, SAGEMAKER_HF_MAX_TOKENS=100) as server:
        reply = server.client.post("/v1/completions", json={"prompt": ["a"] * 6, "n": 2, "max_tokens": 10})
        assert (reply.status_code, "MAX_GENERATED_TOKENS" in reply.text) == (413, True)
        assert server.metric("generated_tokens_total") == 0
        reply = server.client.post("/v1/completions", json={"prompt": ["word " * 40] * 6, "max_tokens": 1})
        assert (reply.status_code, "MAX_TOKENS" in reply.text) == (413, True)


def test_empty_gzip_members(server):
    def send(empty):
        body = gzip.compress(b"") * empty + gzip.compress(b'{"inputs": "abc"}')
        return server.invoke(content=body, headers={"Content-Encoding": "gzip"})

    assert (send(49).json(), send(100_000).status_code) == ({"length": 3}, 413)


def test_a_load_that_hangs_is_reported_and_ended(serve, tmp_path):
    model = with_script(tmp_path, "import time\ndef load_fn(model_dir):\n    time.sleep(600)")
    server = serve(
        model, "--workers", 1, wait=False, SAGEMAKER_HF_LOAD_TIMEOUT=4, MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS=1
    )
    assert server.process.wait(60) == 1
    for words in ("still loading", "line 3 in load_fn", "raise SAGEMAKER_HF_LOAD_TIMEOUT"):
        assert words in server.log


def test_no_reply_carries_another_callers_id(serve, tmp_path):
    source = """
        import json
        def input_fn(body, content_type):
            global request_id
            request_id = json.loads(body)["id"]
            return "A fine day. " * 20
        def output_fn(prediction, accept):
            return {"id": request_id}
    """
    CASES["text-classification"].save(tmp_path)
    server = serve(with_script(tmp_path, source), "--workers", 1)
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(lambda n: server.invoke({"id": n}).json()["id"], range(100))) == list(range(100))
