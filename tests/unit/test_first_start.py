"""What a first start says while it waits, and what it leaves in the engine cache."""

import io
import logging
import os
import signal
import subprocess
import sys
import types

import pytest

from sagemaker_hf_inference.core import logs, progress
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.engines.compile import cache
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.models import hub, requirements
from tests.support import models
from tests.support.servers import eventually, run_cli


@pytest.mark.parametrize("is_on", [True, False])
def test_slow_work_is_announced_even_in_a_quiet_log(monkeypatch, is_on):
    monkeypatch.setattr(progress, "_FIRST_SECONDS", 0.01)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setattr(progress.logger, "level", progress.logger.level)
    logs.configure(Settings(log_level=logging.WARNING, progress=is_on), log := io.StringIO())
    asked = []
    with progress.announced("Baking", lambda: asked.append(1) or "half done"):
        eventually(lambda: len(asked) > 1)
    assert ("Baking\n" in log.getvalue(), " s; half done)" in log.getvalue()) == (is_on, is_on)


def test_a_download_says_how_far_it_is(monkeypatch, tmp_path):
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "files_to_load", lambda *_, **__: ["vocab.txt", "tokenizer.json"])
    status = hub._download_status(models.EMBEDDINGS, 2_000_000)
    assert status() == "0 of 2 MB"
    hub.download(models.EMBEDDINGS, Settings())
    assert status() == "1 of 2 MB"


def test_an_install_names_its_package_and_no_url(tmp_path):
    (log := tmp_path / "pip.log").write_text("Collecting timm>=1\n  Downloading https://me:pw@host/timm.whl\n")
    assert requirements._pip_status(log) == "collecting timm"


@pytest.mark.slow
def test_invoke_says_that_it_compiles_and_only_the_first_time(tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path / "model")
    first, second = (run_cli("invoke", tmp_path / "model", "Hi", SAGEMAKER_HF_CACHE=str(tmp_path)) for _ in range(2))
    assert ("Compiling for onnx" in first.stderr, second.stderr, first.stdout) == (True, "", second.stdout)


def engine(engines, name, used_at):
    (engines / name).mkdir()
    (engines / name / "model.onnx").write_bytes(b"x" * 100)
    (engines / f"{name}.used").touch()
    os.utime((engines / name).with_suffix(".used"), (used_at, used_at))


def folders_in(engines):
    return sorted(path.name for path in engines.iterdir() if path.is_dir())


def test_the_engines_used_longest_ago_go_first(tmp_path):
    for name, used_at in [("a", 30), ("b", 10), ("c", 20), ("d", 40)]:
        engine(tmp_path, name, used_at)
    cache.shrink(tmp_path, 400)
    assert folders_in(tmp_path) == ["a", "b", "c", "d"]
    cache.shrink(tmp_path, 250)
    assert folders_in(tmp_path) == ["a", "d"]


def test_an_engine_stays_while_another_process_uses_it(tmp_path, caplog):
    engine(tmp_path, "a", 10)
    code = f"import sys, pathlib, {cache.__name__} as e; e.hold(pathlib.Path(sys.argv[1])); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "a"], **pipes) as user:
        user.stdout.readline()
        cache.shrink(tmp_path, 1)
        assert (folders_in(tmp_path), "more than SAGEMAKER_HF_CACHE_BYTES" in caplog.text) == (["a"], True)
        user.kill()
    cache.shrink(tmp_path, 1)
    assert folders_in(tmp_path) == []


def test_compiling_makes_room_and_keeps_its_own_engine(load, tmp_path):
    (engines := tmp_path / "cache/engines").mkdir(parents=True)
    engine(engines, "old", 10)
    models.tiny("BertForSequenceClassification", tmp_path / "model")
    service = load(tmp_path / "model", SAGEMAKER_HF_CACHE=str(engines.parent), SAGEMAKER_HF_CACHE_BYTES="1000")
    assert [name[:4] for name in folders_in(engines)] == ["onnx"]
    assert service.ask("Hi")


@pytest.fixture
def entry(tmp_path):
    runtime = types.SimpleNamespace(name="any", version=lambda: "1")
    options = EngineOptions(Choice(), 1, tmp_path, timeout=60, scratch=tmp_path)
    return cache.CacheEntry(models.tiny("BertModel"), runtime, "fp32", options)


def write_graph(draft):
    (draft / "graph").write_text(f"from {os.getpid()}")


def read_graph(folder):
    return (folder / "graph").read_text()


def test_a_worker_that_waited_takes_the_engine_that_another_built(entry, monkeypatch):
    lock, built = cache.FileLock, []

    def after_another_worker(path):
        built.append(entry.build(read_graph, write_graph))
        monkeypatch.setattr(cache, "FileLock", lock)
        return lock(path)

    monkeypatch.setattr(cache, "FileLock", after_another_worker)
    assert [entry.open(read_graph, write_graph)] == built


def test_a_compiler_that_is_killed_is_named_and_not_run_again(entry):
    for write in (lambda draft: os.kill(os.getpid(), signal.SIGKILL), write_graph):
        with pytest.raises(CompileError, match="crashed, perhaps for lack of memory"):
            entry.open(read_graph, write)
    assert folders_in(entry.folder.parent) == []
