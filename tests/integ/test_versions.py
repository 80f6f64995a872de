"""Reloads, new versions and restarted workers, on both servers."""

import contextlib
import json
import os
import pty
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.models import with_script
from tests.support.servers import BIN, Server, eventually, free_port

pytestmark = pytest.mark.slow

SCRIPT = """
import os, time
from pathlib import Path
from words import greeting
def load_fn(model_dir): return Path(__file__).parents[1] == Path(model_dir)
def predict_fn(data, is_in_place):
    import late
    time.sleep(0.01)
    return {"words": ["VERSION", greeting.WORD, late.WORD], "pid": os.getpid(), "in_place": is_in_place}
"""


def write(folder, version):
    with_script(folder, SCRIPT.replace("VERSION", version))
    (folder / "code/words").mkdir(exist_ok=True)
    for name in ("words/greeting.py", "late.py"):
        (folder / "code" / name).write_text(f"WORD = {version!r}")
    return folder


def version_in(reply):
    assert reply.status_code == 200, reply.text
    (version,) = set(reply.json()["words"])
    return version


@contextlib.contextmanager
def under_load(call):
    """Four callers, all through the block. Gives the versions that answered; any failure fails the test."""
    versions, is_done = set(), threading.Event()

    def keep_calling():
        while not is_done.is_set():
            versions.add(version_in(call()))

    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(keep_calling) for _ in range(4)]
        try:
            eventually(lambda: versions or futures[0].done())
            yield versions
        finally:
            is_done.set()
        for future in futures:
            future.result()


def test_sighup_switches_with_no_failed_request_and_a_broken_version_changes_nothing(serve, tmp_path):
    server = serve(write(tmp_path, "one"), "--workers", 2)
    with under_load(lambda: server.invoke({})) as versions:
        old = server.invoke({}).json()["pid"]
        with_script(tmp_path, "def load_fn(model_dir): raise OSError('a slip of the pen')")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "was not reloaded" in server.log)
        assert ("a slip of the pen" in server.log, server.ping(), versions) == (True, 200, {"one"})
        write(tmp_path, "two")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "two" in versions and not os.path.exists(f"/proc/{old}/fd/0"))
    assert {version_in(server.invoke({})) for _ in range(6)} == {"two"}
    assert server.metric("worker_restarts_total") == 0


def test_a_restarted_worker_runs_the_code_that_was_loaded(serve, tmp_path):
    server = serve(write(tmp_path, "one"), "--workers", 1)
    first = server.invoke({}).json()
    write(tmp_path, "two")
    (tmp_path / "code/words/greeting.py").unlink()
    (tmp_path / "code/words").rmdir()
    os.kill(first["pid"], signal.SIGKILL)
    eventually(lambda: server.metric("worker_restarts_total"))
    second = server.invoke({}).json()
    assert (second["words"], second["in_place"], second["pid"] != first["pid"]) == (["one"] * 3, True, True)


def test_reload_follows_the_files_in_code(serve, tmp_path):
    server = serve(write(tmp_path, "one"), "--workers", 1, "--reload")
    (tmp_path / "code/words/greeting.py").write_text("WORD = (")
    eventually(lambda: "SyntaxError" in server.log)
    assert version_in(server.invoke({})) == "one"
    (tmp_path / "code/words/greeting.py").write_text("WORD = 'two'")
    eventually(lambda: server.invoke({}).json()["words"] == ["one", "two", "one"])
    assert server.log.count("Reloading") == 2


def test_registering_another_version_switches_to_it(serve, tmp_path):
    for version in ("1.0", "2.0", "3.0"):
        (write(tmp_path / version, version) / "MAR-INF").mkdir()
        manifest = {"model": {"modelName": "m", "modelVersion": version, "handler": "code/inference.py"}}
        (tmp_path / version / "MAR-INF/MANIFEST.json").write_text(json.dumps(manifest))
    with_script(tmp_path / "3.0", "raise ImportError('a missing piece')")
    port = free_port()
    server = serve(None, "--model-store", tmp_path, "--management-port", port)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as manage:
        assert manage.post("/models?url=1.0&initial_workers=2&batch_size=4").status_code == 200
        with under_load(lambda: server.client.post("/predictions/m", json={})):
            assert "a missing piece" in manage.post("/models?url=3.0").text
            assert manage.post("/models?url=1.0").status_code == 409
            assert "Version: 2.0 registered with 2" in manage.post("/models?url=2.0").json()["status"]
            assert version_in(server.client.post("/predictions/m/2.0", json={})) == "2.0"
        assert server.client.post("/predictions/m/1.0", json={}).status_code == 404
        assert [manage.put(f"/models/m/{one}/set-default").status_code for one in ("2.0", "1.0")] == [200, 404]
        (about,) = manage.get("/models/m").json()
        assert (about["modelVersion"], about["minWorkers"], about["batchSize"]) == ("2.0", 2, 4)


def test_closing_its_terminal_stops_the_server(tmp_path):
    ours, theirs = pty.openpty()
    in_terminal = f'exec setsid --ctty "$@" < {os.ttyname(theirs)}'
    command = ["sh", "-c", in_terminal, "sh", BIN / "sagemaker-hf", "serve", write(tmp_path, "one"), "--workers", 1]
    with Server(None, command=command) as server:
        os.close(theirs)
        os.close(ours)
        assert server.process.wait(30) == 0
