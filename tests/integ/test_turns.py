"""A worker that holds several requests, on both servers."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.models import with_script
from tests.support.servers import eventually

SCRIPT = """
    import os, time
    from pathlib import Path
    def load_fn(model_dir): pass
    def predict_batch_fn(batch, model, context):
        time.sleep(0.02)
        context.metrics.add_counter("Passes", 1)
        with open("passes.log", "a") as file: file.write(".")
        return batch
    def steps(name):
        yield f"{os.getpid()}\\n"
        while not Path(name).exists():
            time.sleep(0.01)
            yield ""
        yield name
    def postprocess_fn(data, accept):
        return steps(data["stream"]) if "stream" in data else data
"""
ENDLESS = b"{}\n" * 90_000  # minutes of work, in batches of four


@pytest.fixture
def server(serve, tmp_path):
    return serve(with_script(tmp_path, SCRIPT), "--workers", 1, "--batch-size", 4)


def test_small_requests_pass_a_large_one_whose_work_stops_when_its_caller_leaves(server, server_kind, tmp_path):
    def passes():
        return len((tmp_path / "passes.log").read_text())

    assert server.invoke({"n": 0}).json() == {"n": 0}
    with socket.create_connection(("127.0.0.1", server.port)) as large:
        head = f"POST /invocations HTTP/1.1\r\nHost: a\r\nContent-Length: {len(ENDLESS)}\r\n\r\n"
        large.sendall(head.encode() + ENDLESS)
        eventually(lambda: passes() > 3)
        assert [server.invoke({"n": n}).json() for n in range(5)] == [{"n": n} for n in range(5)]
        assert server_kind == "native" or eventually(lambda: server.log.count("Passes.Count") > 3)

    def a_request_is_the_only_work():
        before = passes()
        assert [server.invoke({"n": n}).status_code for n in range(3)] == [200] * 3
        return passes() == before + 3

    eventually(a_request_is_the_only_work, 20)
    assert server.metric("worker_restarts_total") == 0


def test_a_request_past_its_deadline_costs_no_worker(serve, tmp_path):
    server = serve(with_script(tmp_path, SCRIPT), "--workers", 1, SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS=2)
    reply = server.invoke(content=ENDLESS)
    assert (reply.status_code, "was stopped" in reply.text) == (504, True)
    assert (server.invoke({}).status_code, server.metric("worker_restarts_total")) == (200, 0)


def test_streams_arrive_piece_by_piece_side_by_side(server, tmp_path):
    with (
        server.client.stream("POST", "/invocations", json={"stream": "a"}) as first,
        server.client.stream("POST", "/invocations", json={"stream": "b"}) as second,
    ):
        lines = [reply.iter_lines() for reply in (first, second)]
        assert next(lines[0]) == next(lines[1])
        assert server.invoke({"n": 1}).json() == {"n": 1}
        for name, rest in [("b", lines[1]), ("a", lines[0])]:
            (tmp_path / name).touch()
            assert list(rest) == [name]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: server.invoke({"n": n}).json()["n"], range(40))) == list(range(40))


def test_a_stream_whose_worker_dies_does_not_pass_for_a_whole_answer(server):
    with server.client.stream("POST", "/invocations", content=json.dumps({"stream": "never"})) as reply:
        lines = reply.iter_lines()
        os.kill(int(next(lines)), signal.SIGKILL)
        with pytest.raises(httpx.RemoteProtocolError):
            list(lines)
    assert server.invoke({"n": 1}).json() == {"n": 1}
