"""What `transform` writes for tables with awkward names and cells. `tests/integ/test_transform.py` has the rest."""

import datetime
import json
import uuid

import openpyxl
import pyarrow.parquet
import pytest

from sagemaker_hf_inference.codecs.tables import Format, Reading, TableFile
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.tools.scoring.journal import Outcome
from sagemaker_hf_inference.tools.scoring.writing import Scored, format_for


def scored(source, ending, prediction=None):
    """The rows of the output as dicts, or its lines if it is a CSV."""
    table, output = TableFile(source, Settings(), Reading()), source.with_name(f"out.{ending}")
    outcomes = [Outcome(200, prediction or {"label": "A"}, False) for _ in table.rows()]
    Scored(table, outcomes).write(output, format_for(output, table))
    if ending == "parquet":
        return pyarrow.parquet.read_table(output).to_pylist()
    if ending == "xlsx":
        names, *rows = openpyxl.load_workbook(output).active.values
        return [dict(zip(names, row, strict=True)) for row in rows]
    lines = output.read_text().splitlines()
    return lines if ending == "csv" else list(map(json.loads, lines))


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_columns_of_one_name_all_stay(tmp_path, ending):
    book = openpyxl.Workbook()
    book.active.append(["id", "id", "id_2", None, "text"])
    book.active.append([1, 2, 3, 4, "a"])
    book.save(source := tmp_path / "in.xlsx")
    (row,) = scored(source, ending)
    assert row.items() >= {"id": 1, "id_3": 2, "id_2": 3, "": 4, "text": "a"}.items()


def test_a_sheets_column_keeps_its_type_where_a_row_ends_before_it(tmp_path):
    book = openpyxl.Workbook()
    for row in [["text", "stars"], ["a", 5], ["b"]]:
        book.active.append(row)
    book.save(source := tmp_path / "in.xlsx")
    assert [row["stars"] for row in scored(source, "parquet")] == [5, None]


def test_a_renamed_prediction_does_not_replace_another(tmp_path):
    (source := tmp_path / "in.csv").write_text("label,text\ntrue,a\n")
    assert scored(source, "parquet", {"label": "A", "predicted_label": "B"}) == [
        {"label": "true", "text": "a", "predicted_label": "A", "predicted_predicted_label": "B"}
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [([{}], ["{}"]), ([[{}]], ["[{}]"]), (["a\ud83d"], ["a\\ud83d"]), ([{"a": True}, 1], ['{"a":true}', "1"])],
    ids=["empty object", "nested empty object", "half a surrogate pair", "several types"],
)
def test_a_column_that_parquet_has_no_type_for_is_text(tmp_path, values, expected):
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": "a", "x": one}) + "\n" for one in values))
    assert [row["x"] for row in scored(source, "parquet")] == expected


def test_a_long_id_keeps_its_digits_in_a_workbook(tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": "a", "id": 1234567890123456789, "count": 12}\n')
    assert scored(source, "xlsx") == [{"text": "a", "id": "1234567890123456789", "count": 12, "label": "A"}]


def test_any_value_of_a_parquet_file_fits_a_cell(tmp_path):
    columns = {"text": ["a"], "times": [[datetime.time(1)]], "scores": [[float("nan")]]}
    key = uuid.UUID(int=1)
    columns["key"] = pyarrow.array([key.bytes], pyarrow.uuid())
    pyarrow.parquet.write_table(pyarrow.table(columns), source := tmp_path / "in.parquet")
    assert scored(source, "csv")[1] == f'a,"[""01:00:00""]",[NaN],{key},A'
    assert list(scored(source, "xlsx")[0].values()) == ["a", '["01:00:00"]', "[NaN]", str(key), "A"]


def test_a_name_does_not_become_a_formula_in_a_csv(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "=1+1": [1]}), source := tmp_path / "in.parquet")
    assert scored(source, "csv", {"=2+2": 1})[0] == "text,'=1+1,'=2+2"
    (source := tmp_path / "in.csv").write_text("text,=1+1\na,1\n")
    assert scored(source, "csv", {"=2+2": 1})[0] == "text,=1+1,'=2+2"


def test_a_parquet_file_of_many_small_groups_keeps_each_row_with_its_answer(tmp_path):
    texts = pyarrow.array(map(str, range(3000))).dictionary_encode()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), source := tmp_path / "in.parquet", row_group_size=700)
    outcomes = [Outcome(200, {"read": number if number < 2000 else number + 0.5}, False) for number in range(3000)]
    Scored(TableFile(source, Settings(), Reading()), outcomes).write(tmp_path / "out.parquet", Format.PARQUET)
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert (written["text"].type, written["text"].to_pylist()) == (texts.type, texts.to_pylist())
    assert written["read"].to_pylist() == [outcome.value["read"] for outcome in outcomes]
