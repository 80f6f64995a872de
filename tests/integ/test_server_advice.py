"""What the server's own errors advise works when it is followed. Settings are taken from the messages themselves."""

import contextlib
import json
import os
import re
import shutil
import socket
import stat
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import Settings, warn_of_unknown_variables
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.server.models.queue import Queue
from sagemaker_hf_inference.server.models.specs import specs_for
from sagemaker_hf_inference.server.telemetry import open_exporter
from sagemaker_hf_inference.workers.mms.launch import require_mms
from sagemaker_hf_inference.workers.sizing import Machine, size
from sagemaker_hf_inference.workers.supervisor import Supervisor
from tests.support.models import with_script
from tests.support.servers import BIN, Server, free_port, needs_mms, run_cli

pytestmark = pytest.mark.slow

SCRIPT = """
    import os, time
    def load_fn(model_dir): time.sleep(float(os.environ.get("LOAD_SECONDS", 0)))
    def predict_fn(data, model):
        time.sleep(data.get("seconds", 0))
        return "ok"
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_script(tmp_path_factory.mktemp("store") / "echo", SCRIPT)


def variables_in(message):
    return re.findall(r"\b(?:SAGEMAKER|MMS|OTEL|NEURON)_[A-Z_]+", str(message))


def failure_of(*arguments, **environ):
    with pytest.raises(AssertionError, match="Error: ") as failure, Server(*arguments, **environ):
        pass
    return str(failure.value).rpartition("Error: ")[2].splitlines()[0]


def start(*arguments, **environ):
    return Server(*arguments, SAGEMAKER_HF_WORKERS=1, **environ)


def test_a_port_or_an_address_that_cannot_be_had_is_named_by_its_own_setting():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environ = {f"SAGEMAKER_HF_{name}PORT": taken.getsockname()[1] for name in ("", "MANAGEMENT_", "METRICS_")}
        environ |= {"SAGEMAKER_HF_MANAGEMENT_HOST": "192.0.2.1", "SAGEMAKER_HF_API_KEY": "k"}  # which is no machine's
        for _ in range(4):
            message = failure_of(None, command=[BIN / "serve"], SAGEMAKER_MULTI_MODEL="true", **environ)
            (variable,) = variables_in(message)
            environ[variable] = "127.0.0.1" if variable.endswith("HOST") else free_port()
        environ["SAGEMAKER_HF_PORT"] = ""  # for the one that the test's client calls
        with Server(None, command=[BIN / "serve"], SAGEMAKER_MULTI_MODEL="true", **environ) as server:
            assert server.ping() == 200


def test_from_one_model_to_loading_others(model, tmp_path):
    asked = {"model_name": "second", "url": "echo"}
    with start(model, "--management-port", port := free_port()) as server:
        assert re.search("--multi-model .* in --models", server.client.post("/models", json=asked).text)
        assert "--model-store DIR" in server.client.post(f"http://127.0.0.1:{port}/models?url=echo").text
        assert "POST /invocations, on the serving port" in server.client.post(f"http://127.0.0.1:{port}/x").text
        assert server.invoke({}).json() == "ok"
    assert "List those to start with in --models" in failure_of("org/model", "--multi-model")
    (listed := tmp_path / "models.yaml").write_text(f"first: {model}")
    assert f"use --models {listed}" in failure_of(listed)
    flags = ["--multi-model", "--models", listed, "--model-store", model.parent, "--management-port", port]
    with start(None, *flags) as server:
        assert server.client.post("/models", json=asked).status_code == 200
        assert server.client.post("/models/first/invoke", json={}).json() == "ok"


def test_from_an_empty_server_to_an_answer(model):
    with start(None, "--model-store", model.parent, "--management-port", port := free_port()) as server:
        models = f"http://127.0.0.1:{port}/models"
        assert "POST /models on the management port" in server.invoke({}).text
        assert "Leave the parameter out" in server.client.post(f"{models}?url=echo&handler=a.py").text
        assert "Use scale workers API" in server.client.post(f"{models}?url=echo").text
        assert "unregister the model first" in server.client.post(f"{models}?url=echo").text
        assert server.client.delete(f"{models}/echo").status_code == 200
        assert server.client.post(f"{models}?url=echo").status_code == 200
        assert server.client.put(f"{models}/echo?min_worker=1&synchronous=true").status_code == 200
        assert re.search("POST /models/NAME/invoke.*TargetModel", server.invoke({}).text)
        assert server.client.post("/models/echo/invoke", json={}).json() == "ok"
        assert server.invoke({}, headers={"X-Amzn-SageMaker-Target-Model": "echo"}).json() == "ok"


def test_each_limit_is_lifted_by_the_variables_that_its_refusal_names(model):
    def slowly(first, rest, seconds=1.3):
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
            connection.sendall(b"POST /invocations HTTP/1.1\r\nContent-Type: application/json\r\n" + first)
            time.sleep(seconds)
            with contextlib.suppress(ConnectionError):
                connection.sendall(rest)
            return b"".join(iter(lambda: connection.recv(9999), b"")).decode()

    def replies():
        head = b"Connection: close\r\nContent-Length: 2\r\n\r\n"
        with ThreadPoolExecutor() as threads:
            stalled = [threads.submit(slowly, b"", head + b"{}"), threads.submit(slowly, head + b"{", b"}")]
            others = [server.invoke({}, headers={"Cookie": "a" * 2000}), server.invoke({"seconds": 1})]
            return [*(one.result() for one in stalled), *(one.text for one in others)]

    environ = {"SAGEMAKER_HF_STALL_SECONDS": 0.4, "SAGEMAKER_HF_MAX_HEADER_BYTES": 1000, "LOAD_SECONDS": 0.5}
    environ |= {"MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS": 0.2, "SAGEMAKER_STARTUP_TIMEOUT": 0.2}
    environ |= dict.fromkeys(variables_in(failure_of(model, SAGEMAKER_HF_WORKERS=1, **environ)), 99_999)
    with start(model, **environ) as server:
        named = [variables_in(reply) for reply in replies()]
    assert all(named), named
    with start(model, **environ | {name: 99_999 for names in named for name in names}) as server:
        assert [reply[-4:] for reply in replies()] == ['"ok"'] * 4


def test_an_upload_that_lost_its_room_is_told_what_makes_more(model):
    body = json.dumps({"inputs": "a" * 200_000}).encode()
    head = b"POST /invocations HTTP/1.1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)

    def paused_beside_another(**environ):
        with start(model, **environ) as server, socket.create_connection(("127.0.0.1", server.port), 60) as paused:
            paused.sendall(head + body[:-1])
            time.sleep(1.5)
            assert server.invoke(json.loads(body)).status_code == 200
            paused.sendall(body[-1:])
            return paused.makefile().read()

    named = variables_in(paused_beside_another(SAGEMAKER_HF_QUEUE_BYTES=300_000))
    assert "SAGEMAKER_HF_QUEUE_BYTES" in named
    assert paused_beside_another(**dict.fromkeys(named, 999_999)).endswith('"ok"')


@pytest.mark.parametrize("variable", ["MMS_JOB_QUEUE_SIZE", "SAGEMAKER_HF_QUEUE_BYTES"])
def test_a_full_queue(variable):
    def queue_two(environ):
        queue = Queue((settings := Settings.read(environ)).queue_size, settings.queue_bytes)
        queue.put("a", 1)
        queue.put("b", 1)
        return len(queue)

    with pytest.raises(InferenceError) as refusal:
        queue_two({variable: "1"})
    assert queue_two({variable: "1"} | dict.fromkeys(variables_in(refusal.value), "2")) == 2


def test_bench_is_told_where_to_put_the_key_and_reload_what_to_watch(model, tmp_path):
    archive = shutil.make_archive(tmp_path / "model", "gztar", model)
    assert "name the script's with --code" in failure_of(archive, "--reload")
    with start(archive, "--reload", "--code", model / "code", SAGEMAKER_HF_API_KEY="secret") as server:
        command = "bench", server.url, "--requests", 1, "--clients", 1
        (variable,) = variables_in(run_cli(*command).stderr)
        assert run_cli(*command, **{variable: "secret"}).returncode == 0


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        (["a/model", "b/model"], "NAME=SOURCE", ["a=a/model", "b=b/model"]),
        (["a=org/b,int8"], "precision=int8", ["a=org/b,precision=int8"]),
        (["a=org/b,cache=on"], "prefix_cache", ["a=org/b,prefix_cache=on"]),
        ("models:\n  a: org/b", "Remove the line `models:`", "  a: org/b"),
        ("- org/b", "under it `source:`", "a:\n  source: org/b"),
    ],
)
def test_lists_of_models(tmp_path, wrong, advice, right):
    def read(given):
        if isinstance(given, list):
            return specs_for(given, Settings())
        (tmp_path / "models.yaml").write_text(given)
        return specs_for([], Settings(models=str(tmp_path / "models.yaml")))

    with pytest.raises(StartupError, match=advice):
        read(wrong)
    assert read(right)[0].name == "a"


@pytest.mark.parametrize(
    "name", ["PARAMETERS", "ALLOW_ORIGINS", "ALLOW_HOSTS", "ENGINE", "RELOAD", "KV_CACHE_TOKENS", "LOG_FORMAT", "PORT"]
)
def test_the_example_for_a_bad_value_is_a_good_one(name):
    with pytest.raises(StartupError) as refusal:
        Settings.read({f"SAGEMAKER_HF_{name}": "? ?"})
    example = re.search(r"must be .*?(?:such as |one of |from |(?=true))(\{.*\}|[^ ,]+)", str(refusal.value))[1]
    assert Settings.read({f"SAGEMAKER_HF_{name}": example.removesuffix(".")})


def test_a_misspelt_variable(caplog):
    warn_of_unknown_variables(["SAGEMAKER_HF_WORKER"])
    assert Settings.read({variables_in(caplog.text)[-1]: "3"}).workers == 3


def test_a_protocol_for_spans(caplog):
    pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
    environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}
    assert open_exporter(Settings.read(environ)) is None
    assert open_exporter(Settings.read(environ | dict.fromkeys(variables_in(caplog.text), "http/protobuf")))


@pytest.mark.parametrize("environ", [{"MMS_DEFAULT_WORKERS_PER_MODEL": "3"}, {"NEURON_RT_NUM_CORES": "4"}])
def test_too_few_neuron_cores(tmp_path, environ):
    def sized(environ):
        return size(LocalModel(str(tmp_path)), Settings.read(environ), Machine(8, 2**36, neuron_cores=2))

    with pytest.raises(StartupError) as refusal:
        sized(environ)
    assert sized(environ | dict.fromkeys(variables_in(refusal.value), "2"))


def test_folders_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError) as refusal:
        Settings(cache=str(tmp_path / "file")).cache_folder(None)
    assert Settings.read(dict.fromkeys(variables_in(refusal.value), str(tmp_path))).cache_folder(None) == tmp_path
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setattr(tempfile, "tempdir", f"{short}/absent")
        with pytest.raises(StartupError, match="Name one in TMPDIR"):
            Supervisor()
        monkeypatch.setattr(tempfile, "tempdir", None)
        monkeypatch.setenv("TMPDIR", short)
        with contextlib.closing(Supervisor()) as supervisor:
            assert supervisor.scratch.is_relative_to(short)


@needs_mms
def test_a_wrong_java_home(tmp_path):
    with pytest.raises(StartupError, match=r"JAVA_HOME .* Correct or unset that") as refusal:
        require_mms(os.environ | {"JAVA_HOME": str(tmp_path)})
    require_mms({"PATH": os.environ["PATH"]})
    assert Settings.read(dict.fromkeys(variables_in(refusal.value), "native")).server == "native"


@needs_mms
def test_mms_takes_the_variable_that_replaces_its_file_and_opens_no_port_of_its_own(model, tmp_path):
    addresses = {f"{name}_address": f"http://127.0.0.1:{free_port()}" for name in ("inference", "management")}
    (tmp_path / "config").write_text("".join(f"{key}={value}\n" for key, value in addresses.items()))
    environ = {f"MMS_{key.upper()}": value for key, value in addresses.items()} | {"MMS_JOB_QUEUE_SIZE": 7}
    with start(model, "--server", "mms", MMS_CONFIG_FILE=tmp_path / "config", **environ) as server:
        assert "such as MMS_JOB_QUEUE_SIZE" in server.log
        assert '"queue_size":7' in server.client.get("/info").text.replace(" ", "")
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert "java" in [child.name() for child in children]
        assert [one for child in children for one in child.net_connections("inet") if one.status == "LISTEN"] == []
        (socket_file,) = server.temp.glob("*/management.sock")
        assert stat.S_IMODE(socket_file.parent.stat().st_mode) == 0o700
