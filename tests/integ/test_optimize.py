import json
import shutil

import psutil
import pytest

from sagemaker_hf_inference.core import hardware
from tests.support import models
from tests.support.servers import Server, run_cli

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimize")
    models.tiny("BertModel", folder / "model", hidden_size=64, initializer_range=0.02)
    result = run_cli(
        "optimize",
        folder / "model",
        "--output",
        folder / "fast",
        "--precision",
        "int8",
        "--task",
        "sentence-embeddings",
    )
    assert result.returncode == 0, result.stderr
    return folder / "fast", result.stdout


def test_it_reports_each_choice(optimized):
    rows = {tuple(line.split()[:2]): line for line in optimized[1].splitlines()}
    assert {("torch", "fp32"), ("onnx", "fp32"), ("openvino", "fp32"), ("openvino", "half")} <= rows.keys()
    for engine in ("onnx", "openvino"):
        assert "cosine 0.99" in rows[engine, "int8"] or "cosine 1.0" in rows[engine, "int8"]


def test_the_folder_starts_without_compiling_and_can_be_benchmarked(optimized, tmp_path):
    note = json.loads((optimized[0] / "sagemaker-hf.json").read_text())
    assert note["measured_on"] == hardware.fast_instructions("int8")
    with Server(optimized[0], SAGEMAKER_HF_CACHE=tmp_path) as server:
        assert f"Task: sentence-embeddings, on {note['engine']}, int8" in server.log
        assert "Compiling" not in server.log
        assert "The engine runs alone" in server.log
        table = run_cli("bench", server.url, "--clients", 3, "--requests", 9).stdout.splitlines()
        assert (table[1].split()[0], table[1].split()[-1]) == ("3", "0")
        assert "status 400" in run_cli("bench", server.url, '{"inputs": 7}').stderr
        family = psutil.Process(server.process.pid).children(recursive=True)
        libraries = " ".join(mapped.path for one in family for mapped in one.memory_maps())
        assert ("tokenizers" in libraries, "libtorch" in libraries) == (True, False)


def test_other_weights_are_compiled_again(optimized, tmp_path):
    folder = shutil.copytree(optimized[0], tmp_path / "retrained")
    models.tiny("BertModel", folder, hidden_size=64, initializer_range=0.03)
    result = run_cli("check", folder)
    assert "compiled again" in result.stderr
    assert ", int8" in result.stdout


def test_a_later_format_is_refused_by_name(optimized, tmp_path):
    (tmp_path / "sagemaker-hf.json").write_text(json.dumps({"format": 2}))
    assert "Upgrade" in run_cli("check", tmp_path).stderr
    assert "in the way" in run_cli("optimize", optimized[0], "--output", tmp_path).stderr


def test_format_1_opens_whatever_became_of_its_engines(tmp_path):
    """The notes are spelled out as the first release wrote them. Later ones must still read these."""
    models.tiny("BertModel", tmp_path, hidden_size=64, initializer_range=0.02)
    (tmp_path / "sagemaker-hf.json").write_text('{"format": 1, "engine": "onnx", "precision": "int8", "task": null}')
    (tmp_path / "sagemaker-hf-archive.json").write_text('{"format": 1}')
    (tmp_path / "sagemaker-hf-engines/of-another-runtime").mkdir(parents=True)
    assert "onnx, int8" in run_cli("check", tmp_path).stdout


@pytest.mark.parametrize(("kind", "engine"), [("decoder", "openvino"), ("encoder-decoder", "ctranslate2")])
def test_a_generator_is_written_and_not_converted_again(load, tmp_path, caplog, kind, engine):
    source = (
        models.tiny_writer("LlamaForCausalLM", tmp_path / "in")
        if kind == "decoder"
        else models.from_hub(models.SEQ2SEQ)
    )
    run = run_cli("optimize", source, "--output", tmp_path / "out")
    assert f"Wrote {engine} at fp32" in run.stdout, run.stderr
    with caplog.at_level("INFO"):
        service = load(tmp_path / "out", SAGEMAKER_HF_CACHE=str(tmp_path / "empty"))
    assert (service.description.engine, "Compiling" in caplog.text) == (f"{engine}, fp32", False)
    options = {"do_sample": False, "num_beams": 1, "max_new_tokens": 5}
    assert service.ask("Why?", **options) == load(source, SAGEMAKER_HF_ENGINE="torch").ask("Why?", **options)
