"""Real workers are killed, hung and overloaded, on both servers."""

import gzip
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.media import file_of, picture
from tests.support.models import with_script
from tests.support.servers import BIN, Server, eventually

SCRIPT = """
    import os, sys, time, types
    from pathlib import Path

    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=lambda: None)

    def fail():
        raise RuntimeError("CUDA error: device-side assert triggered")

    def wait_while(name):
        while Path(name).exists():
            time.sleep(0.01)

    def load_fn(model_dir):
        wait_while("slow")
        assert not Path("broken").exists(), "the weights are gone"

    def predict_batch_fn(batch, model):
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)  # only now, as start-up would try to guard it
        print("began", batch, flush=True)
        if "hold" in batch: wait_while("held")
        if "die" in batch: os._exit(3)
        if "hang" in batch: time.sleep(600)
        if "cuda" in batch: cuda.synchronize = fail
        cuda.synchronize()
        return ["x" * 8_000_000 if data == "large" else [data, os.getpid()] for data in batch]
"""


@pytest.fixture
def model(tmp_path):
    return with_script(tmp_path, SCRIPT)


def behind_a_held_worker(server, model, threads, requests):
    """Futures for `requests`, all waiting in the queue, and last for the one that holds the worker."""
    (model / "held").touch()
    holder = threads.submit(server.invoke, "hold")
    eventually(lambda: "began ['hold']" in server.log)
    futures = [threads.submit(server.invoke, one) for one in requests]
    eventually(lambda: server.metric("queue_length") == len(requests))
    return [*futures, holder]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_health_follows_the_workers(serve, model):
    (model / "slow").touch()
    server = serve(model, "--workers", 1, wait=False)
    assert eventually(server.ping) == 503
    assert server.invoke("early").headers["retry-after"]
    (model / "slow").unlink()
    pid = server.wait_until_healthy().invoke("a").json()[1]
    (model / "slow").touch()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: server.ping() == 503)
    (model / "slow").unlink()
    assert server.invoke("b").json()[1] != pid
    assert (server.ping(), server.metric("worker_restarts_total")) == (200, 1)


@pytest.mark.parametrize(("fault", "status"), [("die", 500), ("hang", 504), ("cuda", 500)])
def test_only_the_request_at_fault_fails(serve, model, fault, status):
    # The limit also holds for the request that keeps the worker busy while the others queue.
    server = serve(model, "--workers", 1, SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS=4 if fault == "hang" else 60)
    first_worker = psutil.Process(server.invoke("a").json()[1])
    with ThreadPoolExecutor(4) as threads:
        futures = behind_a_held_worker(server, model, threads, ["b", fault, "c"])
        (model / "held").unlink()
        replies = [future.result() for future in futures]
    assert [reply.status_code for reply in replies] == [200, status, 200, 200]
    assert [replies[0].json()[0], replies[2].json()[0], server.invoke("d").json()[0]] == ["b", "c", "d"]
    assert server.ping() == 200
    assert is_gone(first_worker)
    assert fault != "hang" or "in predict_batch_fn" in server.log


def test_a_model_that_can_no_longer_load_ends_the_server(serve, model):
    server = serve(model, "--workers", 1)
    (model / "broken").touch()
    assert server.invoke("die").status_code == 500
    assert server.invoke("waiting").status_code == 503
    assert server.process.wait(60) == 1
    assert "the weights are gone" in server.log


def test_a_full_queue_refuses_and_sigterm_answers_what_was_accepted(serve, model):
    server = serve(model, "--workers", 1, MMS_JOB_QUEUE_SIZE=3)
    family = psutil.Process(server.process.pid).children(recursive=True)
    with ThreadPoolExecutor(4) as threads:
        futures = behind_a_held_worker(server, model, threads, ["a", "b", "c"])
        refused = server.invoke("d")
        assert (refused.status_code, refused.headers["retry-after"], server.ping()) == (503, "1", 200)
        server.process.terminate()
        eventually(lambda: "Stopping" in server.log)
        (model / "held").unlink()
        assert [future.result().json()[0] for future in futures] == ["a", "b", "c", "hold"]
    assert server.process.wait(30) == 0
    eventually(lambda: all(map(is_gone, family)))
    assert not list(server.temp.iterdir())


def test_nothing_outlives_a_killed_server(serve, model):
    server = serve(model, "--workers", 2)
    family = psutil.Process(server.process.pid).children(recursive=True)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(server.invoke, "hang")
        eventually(lambda: "began" in server.log)
        server.process.kill()
    eventually(lambda: all(map(is_gone, family)) and not list(server.temp.iterdir()))


def test_limits_refuse_under_a_cap_on_memory(serve, model):
    limits = {"MMS_MAX_REQUEST_SIZE": 2_000_000, "SAGEMAKER_HF_MAX_IMAGE_PIXELS": 10_000}
    server = serve(model, "--workers", 1, **limits)
    worker = server.invoke("a").json()[1]
    for pid in (server.process.pid, worker):
        cap = psutil.Process(pid).memory_info().vms + 300_000_000
        resource.prlimit(pid, resource.RLIMIT_AS, (cap, cap))
    for body, headers, status, setting in [
        (bytes(3_000_000), {}, 413, "MMS_MAX_REQUEST_SIZE"),
        (iter([bytes(500_000)] * 5), {}, 413, "MMS_MAX_REQUEST_SIZE"),
        (gzip.compress(bytes(10_000_000)) * 100, {"Content-Encoding": "gzip"}, 413, "MMS_MAX_REQUEST_SIZE"),
        (b"[" * 1_000_000, {}, 400, "MAX_JSON_DEPTH"),
        (file_of(picture(size=(200, 200))), {"Content-Type": "image/png"}, 413, "MAX_IMAGE_PIXELS"),
    ]:
        reply = server.invoke(content=body, headers=headers)
        assert (reply.status_code, setting in reply.text) == (status, True)
    assert len(server.invoke("large").json()) == 8_000_000
    assert server.invoke("b").json() == ["b", worker]


def test_it_serves_with_nothing_but_the_temporary_folder_to_write_to(server_kind, model):
    """Root may write anywhere, so as root the server runs without the capabilities that allow it."""
    drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    if drop and subprocess.run([*drop, sys.executable, "-c", "pass"], check=False).returncode:
        pytest.skip("capabilities cannot be dropped here")
    for folder in (model / "code", model):
        folder.chmod(0o555)
    command = [*drop, BIN / "sagemaker-hf", "serve", model, "--server", server_kind, "--workers", "1"]
    with Server(None, command=command, HOME=model, HF_HOME="", XDG_CACHE_HOME="", SAGEMAKER_HF_CACHE="") as server:
        assert server.invoke("a").json()[0] == "a"
    assert [path.name for path in model.rglob("*")] == ["code", "inference.py"]
