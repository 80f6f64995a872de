"""`Scorer` in this process. tests/clusters has it on Ray and Spark."""

import json
import os
import pickle
import subprocess
import sys

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from PIL import Image

from sagemaker_hf_inference import Scorer
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.tasks.spec import spec_named
from sagemaker_hf_inference.tools.scoring.journal import Outcome
from sagemaker_hf_inference.tools.scoring.returns import Returns, arrow_type
from tests.support import models, reference
from tests.support.every_task import CASES, load_case
from tests.support.services import close_to

TEXTS = ["A much longer text than the others, which comes first.", None, "Short."]
ECHO = """
    import os
    LOADS = open(os.environ["LOADS"], "a", buffering=1) if "LOADS" in os.environ else None
    def load_fn(model_dir):
        LOADS and LOADS.write("x")
        LOADS and LOADS.flush()
    def predict_fn(data, model): return {"read": data["inputs"], "lang": data.get("lang")}
"""


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    models.tiny("BertForSequenceClassification", folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.fixture(scope="module")
def scorer(bert):
    return Scorer(bert, column="review", engine="torch")


@pytest.fixture(scope="module")
def expected(bert):
    first, last = reference.pipeline("text-classification", bert)([TEXTS[0], TEXTS[2]])
    rows = [first, {"label": None, "score": None}, last]
    return [{"id": id, "review": TEXTS[id], **row} for id, row in enumerate(rows)]


COLUMNS = {"id": [0, 1, 2], "review": TEXTS}
BATCHES = {
    "table": (pyarrow.table(COLUMNS), lambda batch: batch.to_pylist()),
    "record batch": (pyarrow.record_batch(COLUMNS), lambda batch: batch.to_pylist()),
    "pandas": (pandas.DataFrame(COLUMNS, index=[9, 9, 2]), lambda batch: json.loads(batch.to_json(orient="records"))),
    "lists": (COLUMNS, lambda batch: pyarrow.table(batch).to_pylist()),
    "arrays": (
        {name: np.array(one) for name, one in COLUMNS.items()},
        lambda batch: pyarrow.Table.from_pandas(pandas.DataFrame(batch)).to_pylist(),
    ),
    "dataset": (datasets.Dataset.from_dict(COLUMNS), list),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_comes_back_as_its_own_type_and_a_bad_row_costs_no_other(scorer, expected, kind):
    batch, rows_of = BATCHES[kind]
    rows = rows_of(scored := scorer(batch))
    assert (type(scored), [bool(row.pop("error")) for row in rows]) == (type(batch), [False, True, False])
    assert (rows, list(rows_of(batch)[0])) == (close_to(expected), ["id", "review"])


def test_the_schema_is_known_beforehand_and_is_the_same_for_any_rows(scorer):
    table = pyarrow.table(COLUMNS | {"Label": ["a", "b", "c"]})
    parts = [table, table[1:2], table[2:], table[:0]]
    schema = scorer.schema(table.schema)
    assert (schema.names[3:], [one.schema for one in scorer(iter(parts))]) == (
        ["predicted_label", "score", "error"],
        [schema] * 4,
    )
    assert len({str(scorer(part.to_pandas()).dtypes) for part in parts}) == 1
    mapped = datasets.Dataset(table).map(scorer, batched=True, batch_size=1)
    assert mapped.data.schema.types == schema.types


def test_it_is_small_and_imports_no_framework_until_it_is_called(bert, scorer):
    scorer(COLUMNS)
    assert len(pickle.dumps(scorer)) < 2000
    program = f"""if True:
        import pickle, sys, pyarrow, sagemaker_hf_inference
        scorer = pickle.loads(pickle.dumps(sagemaker_hf_inference.Scorer({str(bert)!r}, parameters={{"top_k": 2}})))
        print(scorer.schema(pyarrow.schema([])).types[0], "torch" in sys.modules)
    """
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert printed == "list<item: struct<label: string, score: double>> False\n"


def test_a_process_loads_once_and_again_when_the_script_has_changed(tmp_path):
    folder, loads = models.with_script(tmp_path / "model", ECHO), tmp_path / "loads"
    here, first = os.getcwd(), Scorer(folder, env={"LOADS": loads})
    for one in (first, pickle.loads(pickle.dumps(first)), Scorer(folder, env={"LOADS": loads})):
        assert one({"text": ["a"], "LANG": ["de"]})["prediction"] == ['{"read":"a","lang":"de"}']
    assert (loads.read_text(), os.getcwd(), "LOADS" in os.environ) == ("x", here, False)
    models.with_script(folder, ECHO.replace('"read"', '"other"'))
    assert "other" in Scorer(folder, env={"LOADS": loads})({"text": ["a"]})["prediction"][0]


def test_settings_of_the_environment_travel_with_it_and_secrets_do_not(bert, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SAGEMAKER_HF_PARAMETERS", '{"top_k": 2}')
        patch.setenv("HF_TOKEN", "hf_secret")
        pickled = pickle.dumps(Scorer(bert, engine="torch"))
    assert (b"hf_secret" in pickled, len(pickle.loads(pickled)({"text": ["a"]})["prediction"][0])) == (False, 2)


def test_an_async_script_runs(tmp_path):
    script = """
        import asyncio
        def load_fn(model_dir): pass
        async def predict_fn(data, model): return await asyncio.sleep(0.01, len(data["inputs"]))
    """
    scorer = Scorer(models.with_script(tmp_path, script), returns=int)
    assert scorer({"text": ["a" * size for size in range(100, 0, -1)]})["prediction"] == list(range(100, 0, -1))


def test_a_scripts_requirements_are_installed(tmp_path):
    folder = models.with_script(tmp_path, "import for_scorer\ndef load_fn(d): return lambda text: for_scorer.WORD")
    (folder / "code/requirements.txt").write_text(
        f"--no-index\n./{models.write_wheel(folder / 'code', 'for_scorer').name}"
    )
    assert Scorer(folder, returns=str)({"text": ["a"]})["prediction"] == ["hello"]
    (folder / "code/requirements.txt").write_text(
        f"--no-index\n./{models.write_wheel(folder / 'code', 'msgspec').name}"
    )
    with pytest.raises(StartupError, match=r"needs msgspec 1\.0, and this process has imported another"):
        Scorer(folder)({"text": ["a"]})


def test_mistakes_are_named(bert, scorer):
    with pytest.raises(StartupError, match=r"no column 'review'\. Give `column` one of: text"):
        scorer({"text": ["a"]})
    with pytest.raises(TypeError, match="takes whole batches"):
        scorer({"review": "one row, as from Ray's map"})
    with pytest.raises(TypeError, match="got a list"):
        scorer(["a"])
    with pytest.raises(TypeError, match="No such settings: precison"):
        Scorer(bert, precison="int8")
    with pytest.raises(StartupError, match="must be str, int"):
        Scorer(bert, returns=dict)


def test_a_picture_may_be_bytes_an_array_or_an_image(tmp_path):
    CASES["image-classification"].save(tmp_path)
    (image := Image.new("RGB", (40, 30), "teal")).save(file := tmp_path / "teal.png")
    cells = [image, np.array(image), file.read_bytes(), {"bytes": file.read_bytes(), "path": None}]
    scored = Scorer(tmp_path, column="image", engine="torch")({"image": cells})
    assert scored["prediction"] == close_to([reference.pipeline("image-classification", tmp_path)(image)] * 4)


@pytest.mark.parametrize(
    ("form", "answer", "cells"),
    [
        ('{"label": str, "score": float}', [[{"label": "A", "score": 1}]], {"label": "A", "score": 1.0}),
        ("list[{'word': str}]", [], {"prediction": []}),
        ("list[{'word': str}]", {"word": "a"}, {"prediction": [{"word": "a"}]}),
        ("list[float32]", [[0.5]], {"prediction": [0.5]}),
        ("[[float]]", [[[0.5]]], {"prediction": [[0.5]]}),
        ("str", [{"role": "user"}], {"prediction": '[{"role":"user"}]'}),
        ("str", "a\ud83d", {"prediction": "a\\ud83d"}),
        ("json", "a", {"prediction": '"a"'}),
        ("int", 1.5, None),
        ("int", True, None),
        ("int", 2**63, None),
        ("float", [1, 2], None),
        ("{'a': int}", {"a": 1, "b": 2}, None),
    ],
)
def test_an_answer_fits_its_columns_whole_or_is_an_error(form, answer, cells):
    fitted = Returns.parse(form).fitted(Outcome(200, answer, False))
    assert (None if fitted.is_error else fitted.value) == cells


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if (spec := spec_named(name.partition(",")[0])) and spec.rows])
def test_each_tasks_answer_fits_its_columns(load, tmp_path, name):
    case, service = CASES[name], load_case(load, name, tmp_path)
    if kind := spec_named(name.partition(",")[0]).rows(case.parameters, tmp_path):
        inputs = case.inputs[0] if isinstance(case.inputs, list) and isinstance(case.inputs[0], str) else case.inputs
        fitted = (returns := Returns(kind)).fitted(Outcome(200, service.ask(inputs, **case.parameters), False))
        assert not fitted.is_error, fitted.value
        assert pyarrow.array([fitted.value], arrow_type(returns.kinds)).is_valid().to_pylist() == [True]
