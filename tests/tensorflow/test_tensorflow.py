"""Run in an environment with the `tensorflow` extra and no torch."""

from importlib.util import find_spec

import pytest
import transformers

from tests.support import models
from tests.support.servers import Server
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
    assert service.ask(inputs) == close_to(service.pipeline(inputs))


def test_the_example():
    code = models.EXAMPLES / "tensorflow-question-answering/code"
    with Server(models.QUESTIONS, "--code", code, "--workers", 1) as server:
        assert server.invoke({"inputs": ASKED}).json() == "the baker"
