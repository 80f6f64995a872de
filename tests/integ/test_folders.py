"""`transform` on folders and patterns. tests/clusters has the same on Ray."""

import datetime
import gzip
import json
import os
import shutil
import subprocess

import pyarrow.dataset
import pyarrow.parquet
import pytest
from PIL import Image

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.tools.scoring import workers
from sagemaker_hf_inference.tools.scoring.listing import find_inputs
from sagemaker_hf_inference.tools.scoring.tuning import with_large_batches
from tests.support import models, reference
from tests.support.commands import column_of
from tests.support.data_sets import NOTING, lines_in, predicted, write_parts
from tests.support.every_task import CASES
from tests.support.servers import BIN, eventually, run_cli
from tests.support.services import close_to


@pytest.fixture
def transform(tmp_path):
    models.with_script(tmp_path / "model", NOTING)
    (tmp_path / "in").mkdir()
    return lambda *arguments, **environ: run_cli(
        "transform", "model", *arguments, cwd=tmp_path, NOTES=str(tmp_path), SAGEMAKER_HF_WORKERS="1", **environ
    )


def names_in(folder):
    return sorted(
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and "/." not in str(path)
    )


def test_each_table_gets_an_output_of_its_format_and_a_bad_one_stops_no_other(transform, tmp_path):
    source, out = tmp_path / "in", tmp_path / "in/scored"
    (source / "year=2024").mkdir()
    (source / "a.csv").write_text("id,text\n1,a\n2,bad\n")
    (source / "empty.csv").write_text("id,text\n")
    (source / "zero.csv").touch()
    (source / "b.jsonl.gz").write_bytes(gzip.compress(b'{"id": 3, "text": "c"}\n'))
    own = {"id": pyarrow.array([4], "int8"), "text": ["d"], "at": pyarrow.array([datetime.date(2024, 2, 29)])}
    pyarrow.parquet.write_table(pyarrow.table(own), source / "year=2024/part-0")
    (source / "broken.parquet").write_bytes(b"PAR1 and no more")
    (source / "cut.csv.gz").write_bytes(gzip.compress(b"text\n" + os.urandom(500).hex().encode())[:-20])
    (source / "gone.csv").symlink_to("nowhere")
    for marker in ("_SUCCESS", ".a.csv.crc", "README.md"):
        (source / marker).write_text("text\nno\n")
    for _ in range(2):
        result = transform("in", "--output", "in/scored")
        assert (result.returncode, names_in(out)) == (
            1,
            ["a.csv", "b.jsonl.gz", "empty.csv", "year=2024/part-0", "zero.csv"],
        )
        summary = result.stderr.partition("Error: ")[2]
        for words in ("3 of the files", "broken.parquet", "cut.csv.gz is not a whole gzip", "gone.csv", "a.csv, row 2"):
            assert words in summary
    assert predicted(tmp_path) == ["a", "bad", "c", "d"]
    assert (out / "a.csv").read_text().splitlines() == ["id,text,read,error", "1,a,a,", "2,bad,,Not that one."]
    assert (out / "empty.csv").read_text().strip() == "id,text,error"
    assert (out / "zero.csv").read_text() == ""
    assert json.loads(gzip.decompress((out / "b.jsonl.gz").read_bytes())) == {
        "id": 3,
        "text": "c",
        "prediction": {"read": "c"},
    }
    assert pyarrow.parquet.read_table(out / "year=2024/part-0", partitioning=None) == pyarrow.table(
        own | {"read": ["d"], "error": pyarrow.array([None], "string")}
    )


def test_a_second_run_does_what_has_changed_and_no_more(transform, tmp_path):
    write_parts(tmp_path / "in", 3, 2)
    assert "6 rows (100%)" in (first := transform("in", "--output", "out")).stderr
    assert (first.returncode, "rows/s" in first.stderr) == (0, True)
    (tmp_path / "in/0.jsonl").write_text('{"text": "new"}\n')
    (tmp_path / "out/1.jsonl").unlink()
    assert "An earlier run has done 1 of 3 files" in transform("in", "--output", "out").stderr
    assert predicted(tmp_path)[6:] == ["new", "1.0", "1.1"]
    (tmp_path / "model/code/inference.py").write_text(NOTING.replace('"read"', '"other"'))
    transform("in/[12].*", "--output", "out")
    assert [list(lines_in(tmp_path / f"out/{part}.jsonl")[0]["prediction"]) for part in range(3)] == [
        ["read"],
        ["other"],
        ["other"],
    ]


@pytest.mark.parametrize("stop", ["interrupt", "kill"])
def test_an_interrupted_run_loses_and_repeats_no_row(transform, tmp_path, stop):
    texts = write_parts(tmp_path / "in", 3, 200)
    (hold := tmp_path / "hold-1.150").touch()
    command, environ = [BIN / "sagemaker-hf", "transform", "model", "in", "--output", "out"], {"NOTES": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | environ | {"SAGEMAKER_HF_WORKERS": "1"}) as process:
        eventually(lambda: "1.150" in predicted(tmp_path))
        eventually(lambda: any(file.read_text().count("\n") > 150 for file in tmp_path.glob("out/.scored/*")))
        assert "Another run is writing this output" in transform("in", "--output", "out").stderr
        process.send_signal({"interrupt": 2, "kill": 9}[stop])
    assert names_in(tmp_path / "out") == ["0.jsonl"]
    hold.unlink()
    assert transform("in", "--output", "out").returncode == 0
    rows = [row for part in range(3) for row in lines_in(tmp_path / f"out/{part}.jsonl")]
    assert [(row["text"], row["prediction"]["read"]) for row in rows] == list(zip(texts, texts, strict=True))
    assert sorted(predicted(tmp_path)) == sorted([*texts, "1.150"])


def test_a_worker_that_is_killed_loses_no_row(transform, tmp_path):
    texts = write_parts(tmp_path / "in", 2, 100)
    (tmp_path / "die-0.50").touch()
    assert transform("in", "--output", "out").returncode == 0
    assert [row["prediction"]["read"] for part in "01" for row in lines_in(tmp_path / f"out/{part}.jsonl")] == texts
    assert predicted(tmp_path).count("0.50") == 2


def test_nothing_of_the_users_is_written_over(transform, tmp_path):
    write_parts(tmp_path / "in", 1, 1)
    write_parts(tmp_path / "other", 1, 1)
    assert "written over the input" in transform("in", "--output", "in/../in").stderr
    assert "which `transform` did not write" in transform("in", "--output", "other").stderr
    assert "need --output" in transform("in").stderr
    assert "no file to score at in/*.csv" in transform("in/*.csv", "--output", "out").stderr
    assert lines_in(tmp_path / "other/0.jsonl") == lines_in(tmp_path / "in/0.jsonl") == [{"text": "0.0"}]


def test_a_named_form_gives_every_part_the_same_columns(transform, tmp_path):
    for name, texts in {"a": ["bad"], "b": [], "c": ["fine"]}.items():
        pyarrow.parquet.write_table(
            pyarrow.table({"text": pyarrow.array(texts, "string")}), tmp_path / f"in/{name}.parquet"
        )
    transform("in", "--output", "out", "--returns", '{"read": str, "more": list[float32]}')
    assert len({pyarrow.parquet.read_schema(file).to_string() for file in tmp_path.glob("out/*.parquet")}) == 1
    assert pyarrow.dataset.dataset(tmp_path / "out").to_table().to_pylist() == [
        {"text": "bad", "read": None, "more": None, "error": "Not that one."},
        {"text": "fine", "read": "fine", "more": None, "error": None},
    ]
    assert "has 'read' too" in transform("in/c.parquet", "--returns", '{"label": str}').stderr


def test_documents_are_rows_of_one_table_unless_their_lines_are_asked_for(transform, tmp_path):
    for number in range(150):
        (tmp_path / f"in/{number:03}.txt").write_text(f"{number}\nand more")
    assert transform("in", "--output", "in/all.csv").returncode == 0
    (tmp_path / "in/075.5.md").write_text("new")
    transform("in", "--output", "in/all.csv")
    assert column_of(tmp_path / "in/all.csv", "file")[74:77] == ["074.txt", "075.5.md", "075.txt"]
    assert column_of(tmp_path / "in/all.csv", "read")[74:77] == ["74\nand more", "new", "75\nand more"]
    assert len(column_of(tmp_path / "in/all.csv", "read")) == 151
    assert (tmp_path / "log").read_text().count("and more") < 300
    transform("in/00[01].txt", "--output", "lines", SAGEMAKER_HF_TEXT_LINES="true")
    assert column_of(tmp_path / "lines/001.txt", "read") == ["1", "and more"]


def test_one_gzipped_file_is_read_and_written(transform, tmp_path):
    (tmp_path / "one.csv.gz").write_bytes(gzip.compress("\ufeffid;text\r\n1;é\r\n".encode()))
    assert transform("one.csv.gz", "--output", "out.csv.gz").returncode == 0
    assert gzip.decompress((tmp_path / "out.csv.gz").read_bytes()).decode() == "\ufeffid;text;read\r\n1;é;é\r\n"


@pytest.mark.slow
def test_pictures_get_the_pipelines_labels(tmp_path):
    (model := tmp_path / "model").mkdir()
    CASES["image-classification"].save(model)
    (tmp_path / "in/cats").mkdir(parents=True)
    names = ["_DSC1.png", "cats/0.png"]
    for name, colour in zip(names, ["red", "blue"], strict=True):
        Image.new("RGB", (40, 30), colour).save(tmp_path / "in" / name)
    (tmp_path / "in/cats/1.jpg").write_bytes(b"no picture")
    flags = {"cwd": tmp_path, "SAGEMAKER_HF_ENGINE": "torch"}
    result = run_cli("transform", "model", "in", "--output", "out.parquet", **flags)
    assert (result.returncode, "1 of 3 rows have an error in place of a prediction; cats/1.jpg" in result.stderr) == (
        1,
        True,
    )
    *rows, bad = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    expected = reference.pipeline("image-classification", model)([str(tmp_path / "in" / name) for name in names])
    assert rows == close_to([{"file": n, "prediction": p, "error": None} for n, p in zip(names, expected, strict=True)])
    assert (bad["prediction"], bool(bad["error"])) == (None, True)
    alone = json.loads(run_cli("transform", "model", "in/cats/0.png", **flags).stdout)
    assert alone == close_to({"file": "0.png", "prediction": expected[1]})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "",
            [
                "[x].csv",
                "_a=1/b.csv",
                "a.csv",
                "deep/er/c.csv",
                "deep/er/d.jsonl",
                "linked/er/c.csv",
                "linked/er/d.jsonl",
            ],
        ),
        ("*.csv", ["[x].csv", "a.csv"]),
        ("deep/**/*.csv", ["er/c.csv"]),
        ("**/c.*", ["deep/er/c.csv", "linked/er/c.csv"]),
        ("d*", ["deep/er/c.csv", "deep/er/d.jsonl"]),
        ("[x].csv", ["[x].csv"]),
        ("_temporary", ["e.csv"]),
    ],
)
def test_the_files_that_a_source_stands_for(tmp_path, source, expected):
    names = ["a.csv", "[x].csv", "_a=1/b.csv", "deep/er/c.csv", "deep/er/d.jsonl", "_temporary/e.csv", ".git/f.csv"]
    for name in [*names, "~$a.xlsx", "Thumbs.db", "earlier/a.csv", "earlier/.scored/lock", "out/a.csv"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "linked").symlink_to("deep")
    (tmp_path / "deep/up").symlink_to("." if source.startswith("deep") else "..")
    assert [file.name for file in find_inputs(f"{tmp_path}/{source}", f"{tmp_path}/out")[1]] == expected


@pytest.mark.parametrize(("chosen", "expected"), [(None, 256), ("32", 32)])
def test_an_archive_gets_large_batches_too_unless_their_size_is_chosen(tmp_path, monkeypatch, chosen, expected):
    models.tiny("BertForSequenceClassification", folder := tmp_path / "model")
    archive = shutil.make_archive(str(folder), "gztar", folder)
    monkeypatch.setenv("SAGEMAKER_HF_BATCH_SIZE", chosen or "")
    with workers.started(archive, Settings(engine="torch"), 1, with_large_batches) as running:
        assert running._model.at_once == expected


def test_rows_that_fail_alike_are_logged_once(transform, tmp_path):
    (tmp_path / "in/a.csv").write_text("text\n" + "bad\n" * 20)
    result = transform("in", "--output", "out")
    assert (result.stderr.count("WARNING"), "20 of 20 rows have an error" in result.stderr) == (1, True)
