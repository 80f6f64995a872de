"""`transform --ray`, `Scorer` in Ray Data, and examples/ray, on a cluster of two nodes."""

import os
import subprocess
import sys
from pathlib import Path

import boto3
import psutil
import pyarrow.parquet
import pytest
import ray
from moto.server import ThreadedMotoServer
from ray.cluster_utils import Cluster

from sagemaker_hf_inference import Scorer
from tests.support import models
from tests.support.data_sets import NOTING, lines_in, predicted, write_parts
from tests.support.servers import BIN, assert_on_loopback, eventually, free_port, run_cli
from tests.support.services import close_to

NODE = {"num_cpus": 1, "object_store_memory": 2**28}


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        yield boto3.client("s3")
    server.stop()


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return tmp_path_factory.mktemp("notes")


@pytest.fixture(scope="module")
def cluster(s3, notes):
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NOTES", str(notes))
        patch.setenv("RAY_health_check_failure_threshold", "3")
        cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
        try:
            cluster.add_node(**NODE)
            assert_on_loopback(psutil.Process())
            yield cluster
        finally:
            cluster.shutdown()


def rows_in(folder):
    return pyarrow.parquet.read_table(folder).to_pylist()


def test_this_machine_and_two_nodes_give_the_servers_rows_and_one_node_compiles(
    cluster, s3, bert, reviews, from_server, tmp_path
):
    run_cli("transform", bert, reviews, "--column", "review", "--output", tmp_path / "here")
    assert rows_in(tmp_path / "here") == close_to(from_server)
    s3.create_bucket(Bucket="data")
    for file in reviews.iterdir():
        s3.upload_file(str(file), "data", f"reviews/day=1/{file.name}")
    command = ["transform", bert, "s3://data/reviews", "--column", "review", "--output", "s3://data/reviews/scored"]
    result = run_cli(*command, "--ray", cluster.address)
    assert "1 of 60 rows have an error in place of a prediction; day=1/0.parquet, row 8" in result.stderr
    assert ("room for 2 actors" in result.stderr, result.stderr.count("Compiling for")) == (True, 1), result.stderr
    (tmp_path / "ray").mkdir()
    for part in range(4):
        s3.download_file("data", f"reviews/scored/day=1/{part}.parquet", str(tmp_path / f"ray/{part}.parquet"))
    assert rows_in(tmp_path / "ray") == close_to(from_server)
    assert "An earlier run has done 4 of 4 files" in run_cli(*command, "--ray", cluster.address).stderr


def test_scorer_in_ray_data(cluster, bert, reviews, from_server, tmp_path):
    command = [sys.executable, models.EXAMPLES / "ray/score.py", bert, reviews, tmp_path / "out"]
    subprocess.run(command, env=os.environ | {"RAY_ADDRESS": cluster.address}, check=True, timeout=300)
    expected = [row for row in from_server if row["label"] != "POSITIVE"]
    assert sorted(rows_in(tmp_path / "out"), key=lambda row: row["id"]) == close_to(expected)


def test_a_scorer_takes_the_cpus_that_it_is_given_and_rays_own_batches(cluster, tmp_path):
    script = "import os\ndef load_fn(d): return lambda text: [int(os.environ['MKL_NUM_THREADS'])]"
    scorer = Scorer(models.with_script(tmp_path, script), returns=int)
    with ray.init(cluster.address):
        scored = ray.data.from_items([{"text": "a"}]).map_batches(scorer, num_cpus=1).materialize()
        assert scored.take_all() == [{"text": "a", "prediction": 1, "error": None}]
        assert scored.schema().base_schema.types == scorer.schema(pyarrow.schema({"text": "string"})).types


def test_an_interrupted_command_a_killed_actor_and_a_lost_node_lose_and_repeat_no_row(cluster, notes, tmp_path):
    code = models.with_script(tmp_path / "elsewhere", "import greeting\n" + NOTING) / "code"
    (code / "requirements.txt").write_text(f"--no-index\n./{models.write_wheel(code).name}")
    (tmp_path / "model").mkdir()
    texts, out = write_parts(tmp_path / "in", 6, 20), tmp_path / "out"
    command = [
        BIN / "sagemaker-hf",
        "transform",
        "model",
        "in",
        "--code",
        code,
        "--output",
        out,
        "--ray",
        cluster.address,
    ]
    holds = [notes / f"hold-{part}.10" for part in (4, 5)]

    def held_workers(times):
        """The processes that wait in the two last parts, once each has been reached so often."""
        eventually(lambda: all(predicted(notes).count(f"{part}.10") >= times for part in (4, 5)), 120)
        return [psutil.Process(dict(lines_in(notes / "log"))[f"{part}.10"]) for part in (4, 5)]

    for hold in holds:
        hold.touch()
    with subprocess.Popen(command, cwd=tmp_path) as process:
        first = held_workers(1)
        process.send_signal(2)
    eventually(lambda: not any(one.is_running() for one in first))
    assert sorted(file.name for file in out.glob("*.jsonl")) == [f"{part}.jsonl" for part in range(4)]

    (node,) = cluster.worker_nodes
    raylet = node.all_processes["raylet"][0].process.pid
    with subprocess.Popen(command, cwd=tmp_path) as process:
        (on_head,) = [one for one in held_workers(2) if raylet not in [parent.pid for parent in one.parents()]]
        on_head.parent().kill()
        cluster.remove_node(node, allow_graceful=False)
        for hold in holds:
            hold.unlink()
        assert process.wait(240) == 0
    rows = [row for part in range(6) for row in lines_in(out / f"{part}.jsonl")]
    assert [(row["text"], row["prediction"]["read"]) for row in rows] == list(zip(texts, texts, strict=True))
    assert [predicted(notes).count(f"{part}.0") for part in range(6)] == [1, 1, 1, 1, 3, 3]


def test_with_no_address_it_starts_a_cluster_on_loopback(tmp_path):
    models.with_script(tmp_path / "model", NOTING)
    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / f"in/{name}.md").write_text(name)
    (hold := tmp_path / "hold-a").touch()
    command = [BIN / "sagemaker-hf", "transform", "--ray", "model", "in", "--output", "out"]
    environ = {name: value for name, value in os.environ.items() if "WINDOWS_OR_OSX" not in name}
    with psutil.Popen(command, cwd=tmp_path, env=environ | {"NOTES": str(tmp_path)}) as process:
        try:
            eventually(lambda: "a" in predicted(tmp_path), 120)
            assert_on_loopback(process)
            family = process.children(recursive=True)
            scratch = Path(psutil.Process(lines_in(tmp_path / "log")[0][1]).environ()["TMPDIR"])
        finally:
            hold.unlink()
    assert lines_in(tmp_path / "out/predictions.jsonl") == [
        {"file": f"{n}.md", "prediction": {"read": n}} for n in "ab"
    ]
    eventually(lambda: not any(one.is_running() and one.status() != "zombie" for one in family))
    eventually(lambda: not scratch.exists())


def test_a_model_that_does_not_load_stops_the_run_with_its_reason(cluster, tmp_path):
    write_parts(tmp_path / "in", 1, 1)
    models.with_script(tmp_path / "model", "def load_fn(model_dir): raise KeyError('no such weight')")
    result = run_cli("transform", "model", "in", "--output", "out", "--ray", cluster.address, cwd=tmp_path)
    assert (result.returncode, result.stderr.rstrip()[-26:]) == (1, "KeyError: 'no such weight'")
