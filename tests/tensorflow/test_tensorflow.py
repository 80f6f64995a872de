"""Run in an environment with the `tensorflow` extra and no torch."""

import json
import shutil
import subprocess
from importlib.util import find_spec

import pytest
import transformers

from tests.support import models, reference
from tests.support.servers import BIN, Server, run_cli
from tests.support.services import close_to

ASKED = {"question": "Who keeps the bees?", "context": "The bees are kept by the baker, behind the mill."}
TEXTS = ["A [MASK] day.", "The ferry was [MASK] again, and nobody on the quay could say why."]


def saved(class_name, folder):
    config = transformers.DistilBertConfig(dim=32, n_layers=2, n_heads=4, hidden_dim=64, initializer_range=0.3)
    model = getattr(transformers, class_name)(config)
    model.build_in_name_scope()
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(models.from_hub(models.QUESTIONS)).save_pretrained(folder)
    assert (folder / "tf_model.h5").exists()
    return folder


def test_there_is_no_torch_here():
    assert find_spec("torch") is None


@pytest.mark.parametrize(
    ("head", "task", "inputs"),
    [
        ("ForSequenceClassification", "text-classification", TEXTS),
        ("ForTokenClassification", "token-classification", TEXTS),
        ("ForMaskedLM", "fill-mask", TEXTS),
        ("ForQuestionAnswering", "question-answering", [ASKED, ASKED | {"question": "Where?"}]),
        ("Model", "feature-extraction", TEXTS),
    ],
)
def test_default_pipelines_on_h5(load, tmp_path, head, task, inputs):
    service = load(saved(f"TFDistilBert{head}", tmp_path))
    assert (service.description.task, service.description.engine) == (task, "tensorflow, fp32")
    assert service.ask(inputs) == close_to(reference.pipeline(task, tmp_path, dtype=None)(inputs))


def test_the_example():
    code = models.EXAMPLES / "tensorflow-question-answering/code"
    with Server(models.QUESTIONS, "--code", code, "--workers", 1) as server:
        assert server.invoke({"inputs": ASKED}).json() == "the baker"


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimize") / "saved"
    result = run_cli("optimize", models.SENTIMENT, "--engine", "tensorflow", "--output", folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def sentiment(saved_model):
    with Server(saved_model, "--name", "sentiment") as server:
        yield server


def test_a_pytorch_checkpoint_becomes_a_saved_model(sentiment):
    rows = sentiment.client.post("/v1/models/sentiment:predict", json={"instances": ["Lovely.", "Awful."]}).json()
    assert [answer[0]["label"] for answer in rows["predictions"]] == ["POSITIVE", "NEGATIVE"]


def test_the_newest_version_of_a_bare_saved_model_takes_token_ids(sentiment, saved_model, tmp_path):
    for version in ("9", "0010"):
        (tmp_path / version).symlink_to(saved_model / "1")
    ids = {"instances": [{"input_ids": [101, 8403, 102]}]}
    with Server(tmp_path) as server:
        expected = sentiment.client.post("/v1/models/sentiment:predict", json=ids).json()
        assert server.client.post("/v1/models/model/versions/10:predict", json=ids).json() == close_to(expected)
        assert "tokenizer" in server.client.post("/v1/models/model:predict", json={"instances": ["a"]}).json()["error"]


@pytest.mark.skipif(not shutil.which("go"), reason="needs Go")
def test_the_go_client(sentiment):
    command = ["go", "run", models.EXAMPLES / "tf-serving-sentiment/client.go", "-server", sentiment.url, "Lovely."]
    assert subprocess.check_output(command, text=True).startswith("POSITIVE 0.99")


def test_the_locust_file(sentiment):
    file = models.EXAMPLES / "tf-serving-sentiment/locustfile.py"
    command = [
        BIN / "locust",
        "-f",
        file,
        "--headless",
        "--json",
        "--host",
        sentiment.url,
        "--users=2",
        "--spawn-rate=2",
        "--run-time=8s",  # each call picks its task by chance, and the first ones are slow
    ]
    results = json.loads(subprocess.check_output(command))
    assert {(one["name"], one["num_failures"]) for one in results} == {("text", 0), ("token ids", 0)}
