"""`package`, a local `transform`, and boto3's client against a local server."""

import csv
import json
import os
import subprocess
import tarfile
from pathlib import Path

import boto3
import pytest

from tests.support.models import with_script
from tests.support.servers import run_cli

pytestmark = pytest.mark.slow

ENTRY_POINT = Path(__file__).parents[2] / "docker/entrypoint.sh"
SCRIPT = """
    def load_fn(model_dir): pass
    def predict_fn(data, model):
        print("noise")
        if data["inputs"] == "bad":
            raise ValueError("not this one")
        return iter("ab") if data["inputs"] == "stream" else [{"label": data["inputs"].upper(), "score": 0.5}]
"""


@pytest.fixture
def model(tmp_path):
    return with_script(tmp_path / "outer/model", SCRIPT)


def test_package_gives_the_same_clean_archive_each_time(model, tmp_path):
    (tmp_path / "blob").write_text("weights")
    (model / "weights.txt").symlink_to(tmp_path / "blob")
    for junk in (".DS_Store", "._weights.txt", ".env"):
        (model / junk).touch()
    output = model / "model.tar.gz"
    assert run_cli("package", model.parent, "--output", output).returncode == 0
    first = output.read_bytes()
    os.utime(tmp_path / "blob", (1, 1))
    run_cli("package", model, "--output", output)
    assert output.read_bytes() == first
    with tarfile.open(output) as tar:
        assert tar.getnames() == ["sagemaker-hf-archive.json", "code/inference.py", "weights.txt"]
        assert tar.getmember("weights.txt").isfile()
        assert json.load(tar.extractfile("sagemaker-hf-archive.json")) == {"format": 1}
    assert run_cli("invoke", output, stdin="a").stdout == '[{"label":"A","score":0.5}]'


def test_package_refuses_a_model_that_does_not_load(tmp_path):
    result = run_cli("package", with_script(tmp_path / "model", "import absent"), cwd=tmp_path)
    assert (result.returncode, "absent" in result.stderr, (tmp_path / "model.tar.gz").exists()) == (1, True, False)


def test_package_leaves_out_what_training_left_and_what_is_excluded(model, tmp_path):
    for name in ("model.safetensors", "checkpoint-1/optimizer.pt", "checkpoint-2/optimizer.pt", "data/train.csv"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).touch()
    result = run_cli("package", model, "--exclude", "data/", "--include", "checkpoint-2", cwd=tmp_path)
    assert "only training needs them (0.0 MB): checkpoint-1/." in result.stderr
    with tarfile.open(tmp_path / "model.tar.gz") as tar:
        assert tar.getnames()[1:] == ["checkpoint-2/optimizer.pt", "code/inference.py", "model.safetensors"]
    assert "takes the script out" in run_cli("package", model, "--exclude", "*.py", cwd=tmp_path).stderr


def test_transform_keeps_a_spreadsheets_columns(model, tmp_path):
    rows = [[str(n), f'é "{n}";\r\nsecond line', "true"] for n in range(600)]
    rows[300][1], rows[301][1] = "bad", "=1+a"
    with (tmp_path / "in.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["March"], [], ["id", "Review", "label"], *rows])
    flags = ["--column", "review", "--encoding", "utf-16", "--output", "out.csv"]
    result = run_cli("transform", model, "in.csv", *flags, cwd=tmp_path)
    assert (result.returncode, "1 of 600 rows" in result.stderr, "row 301: not this one" in result.stderr) == (
        1,
        True,
        True,
    )
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *scored = csv.reader(file, delimiter=";")
    assert header == ["id", "Review", "label", "predicted_label", "score", "error"]
    assert [row[:3] for row in scored] == rows
    assert [row[3:] for row in scored[299:302]] == [
        [rows[299][1].upper(), "0.5", ""],
        ["", "", "not this one"],
        ["'=1+A", "0.5", ""],
    ]


def test_transform_of_json_lines(model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"id": 7, "text": "a"}\n\n{"inputs": "b"}\n')
    lines = run_cli("transform", model, tmp_path / "in.jsonl").stdout.splitlines()
    assert json.loads(lines[0]) == {"id": 7, "text": "a", "prediction": [{"label": "A", "score": 0.5}]}
    assert len(lines) == 2
    (tmp_path / "in.jsonl").write_text('{"inputs": "a"}\n{"inputs"\n')
    assert "Line 2" in run_cli("transform", model, tmp_path / "in.jsonl").stderr


def test_a_boto3_client_is_answered_as_by_an_endpoint(serve, model):
    server = serve(model, "--workers", 1)
    client = boto3.client("sagemaker-runtime", endpoint_url=server.url)
    call = {"EndpointName": "any", "ContentType": "text/plain"}
    assert json.load(client.invoke_endpoint(**call, Body="a")["Body"])[0]["label"] == "A"
    with pytest.raises(client.exceptions.ModelError) as refusal:
        client.invoke_endpoint(**call, Body="bad")
    assert refusal.value.response["OriginalStatusCode"] == 400
    events = client.invoke_endpoint_with_response_stream(**call, Body="stream", Accept="text/event-stream")["Body"]
    assert b"".join(event["PayloadPart"]["Bytes"] for event in events) == b'data:"a"\n\ndata:"b"\n\n'
    assert '"B"' in run_cli("invoke", "--endpoint", "any", "b", AWS_ENDPOINT_URL=server.url).stdout
    assert (
        "not this one (status 400)" in run_cli("invoke", "--endpoint", "any", "bad", AWS_ENDPOINT_URL=server.url).stderr
    )


@pytest.mark.parametrize(("driver", "is_used"), [("535.216.01", True), ("580.65.06", False), ("580.105.08", False)])
def test_cuda_compat_libraries_are_used_only_on_an_older_driver(tmp_path, driver, is_used):
    (tmp_path / "libcuda.so.580.65.06").touch()
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.580.65.06")
    (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue Sep 17 2024")
    environ = {"PATH": os.environ["PATH"], "CUDA_COMPAT_DIR": tmp_path, "NVIDIA_VERSION_FILE": tmp_path / "version"}
    printed = subprocess.check_output([ENTRY_POINT, "env"], env=environ, text=True)
    assert (f"LD_LIBRARY_PATH={tmp_path}" in printed) == is_used


def test_caches_go_to_the_large_volume_unless_the_image_has_its_own(tmp_path):
    def variables(**environ):
        environ |= {"PATH": os.environ["PATH"], "HOME": tmp_path}
        printed = subprocess.check_output([ENTRY_POINT, "env"], env=environ, text=True)
        return dict(line.split("=", 1) for line in printed.splitlines())

    assert all(variables()[name].startswith("/tmp/") for name in ("HF_HOME", "SAGEMAKER_HF_CACHE", "TRITON_CACHE_DIR"))
    assert variables(HF_HOME="/mine")["HF_HOME"] == "/mine"
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    assert "HF_HOME" not in variables()


def test_sagemakers_names_for_the_types_are_read(serve, model):
    headers = {"X-Amzn-SageMaker-Content-Type": "text/plain", "X-Amzn-SageMaker-Accept": "text/csv"}
    assert serve(model, "--workers", 1).invoke(content="a", headers=headers).text == "label,score\r\nA,0.5\r\n"
