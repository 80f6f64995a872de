"""`transform` on a local file: its columns, its formats, and a run that is interrupted."""

import csv
import datetime
import json
import subprocess

import openpyxl
import pyarrow.parquet
import pytest

from tests.support.models import with_script
from tests.support.servers import BIN, eventually, run_cli

pytestmark = pytest.mark.slow

BY_TIER = """
    def load_fn(model_dir): pass
    def predict_fn(data, model): return {"label": data["inputs"].upper(), "for": data.get("tier", "nobody")}
"""
HEADER = ["id", "Text", "tier", "day"]
ROWS = [[7, 'é, "a"\nb', "gold", datetime.date(2024, 2, 29)], [8, "=1+1", "tin", datetime.date(2025, 1, 1)]]


@pytest.fixture
def transform(tmp_path):
    with_script(tmp_path / "model", BY_TIER)
    return lambda *arguments: run_cli("transform", "model", *arguments, cwd=tmp_path)


def write_table(path):
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [["March"], [], HEADER, *ROWS]:
            book.active.append(row)
        book.active["B5"].data_type = "s"
        book.save(path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record, default=str) + "\n" for record in records))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([HEADER, *ROWS])


@pytest.mark.parametrize("ending", ["csv", "jsonl", "xlsx", "parquet"])
def test_hooks_get_the_other_columns(transform, tmp_path, ending):
    write_table(tmp_path / f"in.{ending}")
    result = transform(f"in.{ending}", "--column", "text", "--output", "out.parquet")
    assert (result.returncode, "2 of 2 rows (100%)" in result.stderr) == (0, True)
    scored = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert (scored["label"], scored["for"]) == ([row[1].upper() for row in ROWS], ["gold", "tin"])
    assert [[str(cell) for cell in scored[name]] for name in HEADER] == [
        list(map(str, one)) for one in zip(*ROWS, strict=True)
    ]


def test_a_workbook_keeps_its_types_and_gets_no_formula(transform, tmp_path):
    write_table(tmp_path / "in.xlsx")
    assert transform("in.xlsx", "--output", "out.xlsx").returncode == 0
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [cell.value for cell in sheet[1]] == [*HEADER, "label", "for"]
    assert [cell.value for cell in sheet[3]] == [8, "=1+1", "tin", datetime.datetime(2025, 1, 1), "=1+1", "tin"]
    assert {cell.data_type for cell in sheet[3]} == {"n", "s", "d"}


def test_workbooks_that_would_be_misread_are_refused(transform, tmp_path):
    book = openpyxl.Workbook()
    for sheet, text in [(book.active, "a"), (book.create_sheet("Sums"), "=1+1")]:
        sheet.append(["text"])
        sheet.append([text])
    book.save(tmp_path / "in.xlsx")
    (tmp_path / "cut.xlsx").write_bytes((tmp_path / "in.xlsx").read_bytes()[:999])
    assert "Name one with --sheet" in transform("in.xlsx").stderr
    assert transform("in.xlsx", "--sheet", "Sheet").stdout == "text,label,for\na,A,nobody\n"
    assert "formula in A2 was never computed" in transform("in.xlsx", "--sheet", "Sums").stderr
    assert "no whole .xlsx" in transform("cut.xlsx").stderr
    (tmp_path / "in.csv").write_text("text\na\n")
    assert "Leave out --sheet" in transform("in.csv", "--sheet", "Sums").stderr


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_run_goes_on_where_it_was_interrupted(tmp_path, stop):
    script = f"""
        import os, time
        def load_fn(model_dir): pass
        def predict_fn(data, model):
            while data["inputs"] == "600" and not os.path.exists({str(tmp_path / "again")!r}):
                time.sleep(0.01)
            return {{"label": data["inputs"], "again": os.path.exists({str(tmp_path / "again")!r})}}
    """
    with_script(tmp_path / "model", script)
    text = "inputs\n" + "".join(f"{number}\n" for number in range(900))
    (tmp_path / "in.csv").write_text(text)
    command, journal = ["transform", "model", "in.csv", "--output", "out.csv", "--resume"], tmp_path / "._out.partial"
    with subprocess.Popen([BIN / "sagemaker-hf", *command], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        eventually(lambda: journal.exists() and journal.read_text().count("\n") > 512)
        getattr(process, stop)()
    (tmp_path / "again").touch()
    (tmp_path / "in.csv").write_text(text + "one more\n")
    assert "the input changed. Leave out --resume" in run_cli(*command, cwd=tmp_path).stderr
    (tmp_path / "in.csv").write_text(text)
    assert "Going on after row" in run_cli(*command, cwd=tmp_path).stderr
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(row["inputs"], row["label"]) for row in rows] == [(str(number),) * 2 for number in range(900)]
    assert ({row["again"].lower() for row in rows[:512]}, {row["again"].lower() for row in rows[600:]}) == (
        {"false"},
        {"true"},
    )
    assert not journal.exists()
