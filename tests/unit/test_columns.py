"""A script gets the columns that it asks for, or is stopped. It never takes a default beside such a column."""

import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from tests.support.commands import Commands, column_of
from tests.support.models import with_script

LOAD = "import json, os\ndef load_fn(model_dir): return lambda inputs, **more: {'got': inputs, **more}\n"
PREDICT = LOAD + "def predict_fn(data, model): return {'got': %s}"


@pytest.fixture
def commands(tmp_path, monkeypatch, caplog):
    return Commands(tmp_path, monkeypatch, caplog)


def got(commands, script, text, flags=""):
    with_script(Path("m"), script)
    Path("in.csv").write_text(text)
    commands.run(f"transform m in.csv --output out.csv {flags}")
    return column_of("out.csv", "got")


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "requests.jsonl", "in.xlsx", "in.parquet"])
def test_a_column_in_capitals_reaches_the_script_in_every_format(commands, name):
    with_script(Path("m"), PREDICT % "data.get('lang', 'en')")
    record = {"inputs" if name == "requests.jsonl" else "TEXT": "Gut", "LANG": "de"}
    if name.endswith("xlsx"):
        book = openpyxl.Workbook()
        for row in (record, record.values()):
            book.active.append(list(row))
        book.save(name)
    elif name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), name)
    else:
        Path(name).write_text("TEXT, LANG\nGut, de\n" if name == "in.csv" else json.dumps(record))
    commands.run(f"transform m {name} --output out.parquet")
    assert pyarrow.parquet.read_table("out.parquet").to_pylist() == [record | {"got": "de"}]


@pytest.mark.parametrize(
    "hook",
    [
        "def preprocess_fn(body): return {'inputs': json.loads(body).get('SourceLang', 'en')}",
        "def predict_fn(data, model): return {'got': data.get('_'.join(['source', 'lang']), 'en')}",
        "def predict_batch_fn(batch, model): return [(lambda sourceLang='en', **_: model(sourceLang))(**batch[0])]",
        "def transform_fn(model, body, kind, accept): return model(json.loads(body).get('Source Lang', 'en'))",
    ],
)
def test_each_hook_finds_a_column_however_it_spells_it(commands, hook):
    assert got(commands, LOAD + hook, "text,Source Lang\nGut,de\n") == ["de"]


def test_a_column_of_parameters_is_read_as_json(commands):
    script = PREDICT % "data.get('parameters', {}).get('lang', 'en')"
    assert got(commands, script, 'text,Parameters\nGut,"{""lang"": ""de""}"\nGood,\n') == ["de", "en"]


@pytest.mark.parametrize("names", ["lang,lang", "Lang,LANG"])
def test_two_columns_that_the_script_could_mean_stop_the_command(commands, names):
    with_script(Path("m"), PREDICT % "data.get('lang', 'en')")
    Path("in.csv").write_text(f"text,{names}\nGut,de,fr\n")
    assert "Rename one of them" in commands.refusal("transform m in.csv --output out.csv")
    assert not Path("out.csv").exists()
    assert got(commands, PREDICT % "data.get('lang', 'en')", "text,lang,n,n\nGut,de,1,2\n") == ["de"]


def test_a_script_that_takes_no_columns_is_told_how_to_go_without(commands):
    script = PREDICT % "(lambda inputs: inputs)(**data)"
    with pytest.raises(SystemExit, match="add --no-columns"):
        got(commands, script, "id,text\n1,Gut\n")
    assert got(commands, script, "id,text\n1,Gut\n", "--no-columns") == ["Gut"]


def test_the_default_prediction_gets_no_columns(commands, caplog):
    assert got(commands, LOAD, "id,text,parameters\n1,Gut,none\n") == ["Gut"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("asks", "body"),
    [
        ("data.get('lang', 'en')", "text,LANG\nGut,de\n"),
        ("data['lang'] if 'lang' in data else 'en'", "text,lang\nGut,de\n"),
        ("data.copy().pop('lang', 'en')", "text,lang\nGut,de\n"),
        ("[row.get('lang', 'en') for row in data['inputs']]", "question,context,lang\nWer?,Ich,de\n"),
    ],
)
def test_the_server_refuses_a_csv_whose_column_the_script_asks_for(load, tmp_path, asks, body):
    service = load(with_script(tmp_path, PREDICT % asks))
    refusal = service.send(body, "text/csv")
    assert (refusal.status, b"The script reads 'lang'" in refusal.body) == (400, True)
    assert service.send(body.replace("lang", "label").replace("LANG", "got"), "text/csv").status == 200


def test_the_ways_on_from_that_refusal_work(load, tmp_path):
    script = PREDICT % "data.get('lang', 'en')"
    service = load(with_script(tmp_path / "lines", script))
    assert b"Send JSON Lines" in service.send("text,lang\nGut,de\n", "text/csv").body
    assert service.send('{"inputs": "Gut", "lang": "de"}\n', "application/jsonlines").body == b'{"got":"de"}\n'
    script += "\nimport csv\ndef preprocess_fn(body): return next(csv.DictReader(body.splitlines()))"
    assert load(with_script(tmp_path / "own", script)).send("text,lang\nGut,de\n", "text/csv").body == b'{"got":"de"}'
