"""What an error about a file advises works when it is followed. `aws/test_batch_files.py` has the same for jobs."""

import gzip
import json
import os
import re
import shlex
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from sagemaker_hf_inference.codecs.samples import read_samples
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.tools.scoring import journal
from tests.support import models
from tests.support.commands import ECHO, Commands, column_of

TRANSFORM = "transform m in.csv --output out.csv"
COLUMN, HEADER = "SAGEMAKER_HF_CSV_COLUMN", "SAGEMAKER_HF_CSV_HEADER"


@pytest.fixture
def commands(tmp_path, monkeypatch, caplog):
    models.with_script(tmp_path / "m", ECHO)
    (tmp_path / "in.csv").write_text("text\na\n")
    return Commands(tmp_path, monkeypatch, caplog)


@pytest.mark.parametrize(
    ("body", "before", "advice", "after", "mended"),
    [
        ("id,message\n1,a\n", {}, f"{COLUMN} picks another", {COLUMN: "message"}, None),
        ("1,a\n", {}, f"give one in {HEADER}", {HEADER: "id,text"}, None),
        ("1,a\n", {HEADER: "id,note"}, f"{COLUMN} picks another", {HEADER: "id,note", COLUMN: "note"}, None),
        ("a\n", {COLUMN: "note"}, f"no column 'note', which {COLUMN} names", None, "note\na\n"),
        ("id,note\nid,text\n1,a\n", {}, "If line 2 is the header, remove the lines above", None, "id,text\n1,a\n"),
        ("0,text\n1,a\n", {}, "give its first column a name that is no number", None, "n,text\n1,a\n"),
        ("\na\n\ntext\n", {}, "add the header 'inputs' as line 1", None, "inputs\n\na\n"),
        ("text,a\n", {HEADER: "kind,text"}, "Start the CSV with the header 'kind,text'", None, "kind,text\ntext,a\n"),
    ],
)
def test_advice_on_a_csv_body(load, tmp_path, body, before, advice, after, mended):
    folder = models.with_script(tmp_path, ECHO)
    assert advice in json.loads(load(folder, **before).send(body, "text/csv").body)["message"]
    assert load(folder, **after or before).send(mended or body, "text/csv").body == b'{"read":["a"]}'


@pytest.mark.parametrize(
    ("content", "flags", "advice", "followed", "environ"),
    [
        ("id,note\n1,é\n".encode(), "", "--column picks another", "--column note", {}),
        ("1,é\n".encode(), "", f"give one in {HEADER}", "", {HEADER: "id,text"}),
        ("text\né\n".encode("cp1252"), "", "add --encoding cp1252", "--encoding cp1252", {}),
        ("text\né\n".encode("cp850"), "--encoding ascii", "name its encoding in --encoding", "--encoding cp850", {}),
        ("text\né\n".encode("cp1252"), "--encoding ansii", "Give one such as cp1252", "--encoding cp1252", {}),
        ("text\né\n".encode("utf-16"), "", "or --encoding utf-16", "--encoding utf-16", {}),
        (
            "text\né\n".encode("utf-16"),
            "--encoding cp1252",
            "NUL bytes. Remove them, or if it is UTF-16",
            "--encoding utf-16",
            {},
        ),
        ("text\né\n".encode("utf-8-sig"), "--encoding cp1252", "Leave out --encoding", "", {}),
        ("text\né\n".encode(), "--encoding hex", "'hex' is unknown", "", {}),
        ("text\né\n".encode(), "--sheet One", "Leave out --sheet", "", {}),
        ("id;note\n1;é\n".encode(), "--env A=1", "set any variables in the shell", "", {COLUMN: "note"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_advice_on_a_file(commands, content, flags, advice, followed, environ):
    Path("in.csv").write_bytes(content)
    assert advice in commands.refusal(f"{TRANSFORM} {flags}")
    commands.run(f"{TRANSFORM} {followed}", **environ)
    assert "é,é" in Path("out.csv").read_text().replace(";", ",")


@pytest.mark.parametrize(
    ("content", "advice"),
    [(gzip.compress(b"PAR1"), "Unpack it first."), (b"\xef\xbb\xbftext\n\xe9\n", "UTF-8.")],
    ids=["gzip", "not UTF-8"],  # gzip's header has the time, and all test processes must agree on the ids
)
def test_an_encoding_is_not_advised_where_it_cannot_help(commands, content, advice):
    Path("in.csv").write_bytes(content)
    assert commands.refusal(TRANSFORM).endswith(advice)


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_column_that_records_lack_is_refused(commands, name):
    record = {"inputs": "other", "note": "a"}
    Path("in.jsonl").write_text(json.dumps(record))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "in.parquet")
    line = f"transform m {name} --output out.jsonl --column"
    assert "Give one of these in --column: inputs, note" in commands.refusal(f"{line} nope")
    commands.run(f"{line} note")
    assert json.loads(Path("out.jsonl").read_text())["prediction"] == {"read": "a"}


def test_a_column_is_read_from_a_table_that_is_named_as_text(commands):
    Path("in.txt").write_text("id\tnote\n1\ta\n")
    commands.run("transform m in.txt --column note --output out.tsv")
    assert Path("out.tsv").read_text() == "id\tnote\tread\n1\ta\ta\n"


def test_advice_on_sheets_and_outputs(commands):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("May")):
        sheet.append([sheet.title])
    book.save("in.xlsx")
    assert "the sheets 'Sheet', 'May'. Name one with --sheet" in commands.refusal("transform m in.xlsx")
    assert "--resume needs the file in --output" in commands.refusal("transform m in.xlsx --sheet May --resume")
    assert "in a folder that exists" in commands.refusal("transform m in.xlsx --sheet May --output no/out.csv")
    commands.run("transform m in.xlsx --sheet May --resume --output out.csv")
    assert column_of("out.csv", "read") == ["May"]


@pytest.mark.parametrize(("name", "content"), [("in.csv", "text\n%s\n"), ("in.jsonl", '{"text": "%s"}\n')])
def test_rows_that_do_not_fit_a_workbook_are_finished_as_text(commands, capfd, name, content):
    Path(name).write_text(content := content % ("a" * 40_000))
    flags = re.search(r"give (--resume --output (\S+))$", commands.refusal(f"transform m {name} --output in.xlsx"))
    commands.run(f"transform m {name} {flags[1]}")
    assert "Going on after row 1 of 1" in capfd.readouterr().err
    assert (Path(flags[2]).read_text().count("a" * 40_000), Path(name).read_text()) == (2, content)


@pytest.mark.parametrize("first", ['{"format": 1, "the input": "another"}', '{"format": 2}'])
def test_a_run_that_cannot_be_resumed_is_not_told_to_resume(commands, caplog, first):
    Path("._out.partial").write_text(first + '\n[200, "old", false]\n')
    assert "Leave out --resume" in commands.refusal(f"{TRANSFORM} --resume")
    commands.run(TRANSFORM)
    assert (column_of("out.csv", "read"), "--resume" in caplog.text) == (["a"], False)


def test_an_output_that_another_run_is_writing(commands):
    with journal.opened(Path("._out.partial")):
        assert "Wait for it, or name another" in commands.refusal(TRANSFORM)
        commands.run("transform m in.csv --output other.csv")
    assert column_of("other.csv", "read") == ["a"]


@pytest.mark.parametrize(
    ("name", "content"), [("s.csv", b"text\n\xe9\nb\n"), ("s.txt", b"\xe9\nb\n"), ("s.pdf", b"%PDF")]
)
def test_advice_on_samples_is_not_about_a_requests_headers(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=r"\. Save them as \.txt, \.csv or \.jsonl, in UTF-8\.$"):
        read_samples(tmp_path / name, Settings())
    for ending, text in [("txt", "é\nb\n"), ("csv", "text\né\nb\n"), ("jsonl", '{"inputs":"é"}\n{"inputs":"b"}\n')]:
        (path := tmp_path / f"saved.{ending}").write_text(text)
        assert read_samples(path, Settings()) == [{"inputs": "é"}, {"inputs": "b"}]


def test_advice_of_package(commands):
    assert "--no-check" not in commands.refusal("package ./absent")
    assert "Keep it with --include inference.py." in commands.refusal("package m --exclude *.py")
    commands.run("package m --exclude *.py --include inference.py --output kept.tar.gz")
    models.with_script(Path("m"), "import only_on_the_endpoint")
    assert "add --no-check" in commands.refusal("package m")
    commands.run("package m --no-check")
    assert {"kept.tar.gz", "model.tar.gz"} <= set(os.listdir())


@pytest.mark.slow
def test_advice_of_optimize_and_what_its_folder_leaves_out(commands, capfd):
    models.tiny("BertForSequenceClassification", Path("bert"))
    Path("bert/private.txt").write_text("One\nTwo words\nAnd three words\n")
    assert "Name a new or empty folder in --output" in commands.refusal("optimize bert --output bert")
    line = "optimize bert --output 'bert/so fast' --samples bert/private.txt"
    assert "Give the --engine and --precision of a usable row" in commands.refusal(
        f"{line} --engine onnx", SAGEMAKER_HF_COMPILE_TIMEOUT="0.001"
    )
    assert re.search(r"^torch +fp32 .*the original", capfd.readouterr().out, re.MULTILINE)
    commands.run(f"{line} --engine torch --precision fp32", SAGEMAKER_HF_COMPILE_TIMEOUT="0.001")
    assert "Next: sagemaker-hf serve 'bert/so fast'" in capfd.readouterr().out
    assert set(os.listdir("bert/so fast")) ^ set(os.listdir("bert")) == {"private.txt", "so fast", "sagemaker-hf.json"}


@pytest.mark.slow
def test_a_text_that_is_too_long_fails_as_a_row_and_the_advice_reads_it(commands):
    models.tiny("BertForSequenceClassification", Path("bert"))
    Path("in.csv").write_text(f"text\nShort\n{'Rain fell all week. ' * 200}\nShort too\n")
    line, torch = "transform bert in.csv --output out.csv", {"SAGEMAKER_HF_ENGINE": "torch"}
    advice = commands.refusal(line, **torch)
    assert "1 of 3 rows have an error in place of a prediction; row 2:" in advice
    name, value = shlex.split(advice.rpartition("as in ")[2])[0].split("=")
    assert json.loads(value) == {"long_text": "mean"}
    assert list(map(bool, column_of("out.csv", "label"))) == [True, False, True]
    commands.run(f"{line} --resume", **torch, **{name: value})
    assert list(map(bool, column_of("out.csv", "label"))) == [True] * 3
