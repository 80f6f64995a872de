"""A SetFit folder gives the labels and probabilities that SetFit gives."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from setfit import SetFitHead, SetFitModel
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.svm import LinearSVC

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models import hub
from tests.support import models, reference
from tests.support.services import close_to

TEXTS = ["Rain fell all week.", "The soup was lovely.", "My parcel is late.", "Snow is due.", "More bread, please."]
NAMES = ["weather", "food", "post"]
NUMBERS = [0, 1, 2, 0, 1]
ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}


@pytest.fixture
def saved(tmp_path):
    def save(head, targets=None, *steps, **options):
        models.tiny("BertModel", tmp_path / "encoder")
        body = SentenceTransformer(
            modules=[modules.Transformer(str(tmp_path / "encoder")), modules.Pooling(32), *steps]
        )
        model = SetFitModel(body, head, **options)
        if targets is not None:
            head.fit(model.encode(TEXTS), np.array(targets))
        model.save_pretrained(tmp_path / "setfit")
        return reference.copy_of(model), tmp_path / "setfit"

    return save


@pytest.mark.parametrize(
    ("head", "targets", "steps", "options"),
    [
        (LogisticRegression, NUMBERS, [], {"labels": NAMES}),
        (LogisticRegression, NUMBERS, [], {"normalize_embeddings": True}),
        (LogisticRegression, [NAMES[number] for number in NUMBERS], [], {}),
        (LogisticRegression, NUMBERS, [modules.LayerNorm(32)], {"labels": NAMES}),
        (lambda: SetFitHead(32, 3), None, [], {"labels": NAMES}),
    ],
    ids=["names", "numbers", "texts", "a body that only the library runs", "a head in torch"],
)
def test_labels_and_scores(load, saved, head, targets, steps, options):
    model, folder = saved(head(), targets, *steps, **options)
    service = load(folder)
    assert (service.description.task, service.description.engine) == (
        "text-classification",
        "onnx, fp32, without padding",
    )
    labels, scores = np.array(model.predict(TEXTS, as_numpy=True)), model.predict_proba(TEXTS, as_numpy=True)
    expected = [{"label": str(label), "score": float(row.max())} for label, row in zip(labels, scores, strict=True)]
    assert service.ask(TEXTS) == close_to(expected)
    assert service.ask(TEXTS[0]) == close_to(expected[:1])
    assert [one["score"] for one in service.ask(TEXTS[0], top_k=None)] == close_to(np.sort(scores[0])[::-1])


@pytest.mark.parametrize(
    ("strategy", "wrap"), [("one-vs-rest", OneVsRestClassifier), ("multi-output", MultiOutputClassifier)]
)
def test_several_labels_for_a_text(load, saved, strategy, wrap):
    targets = [[1, 0, 0], [0, 1, 1], [0, 0, 0], [1, 0, 1], [0, 1, 0]]
    model, folder = saved(wrap(LogisticRegression(C=1000)), targets, labels=NAMES, multi_target_strategy=strategy)
    expected = [{NAMES[index] for index in np.flatnonzero(row)} for row in model.predict(TEXTS, as_numpy=True)]
    assert [{one["label"] for one in row} for row in load(folder, **ON_TORCH).ask(TEXTS)] == expected
    assert sorted(map(len, expected)) == [0, 1, 1, 2, 2]


def test_a_head_without_probabilities_gives_no_score(load, saved):
    model, folder = saved(LinearSVC(), NUMBERS, labels=NAMES)
    assert load(folder, **ON_TORCH).ask(TEXTS) == [{"label": label, "score": None} for label in model.predict(TEXTS)]


def test_a_pickle_from_the_hub_needs_trust(load, saved, monkeypatch):
    model, folder = saved(LogisticRegression(), NUMBERS, labels=NAMES)
    monkeypatch.setattr(hub, "download", lambda *_: folder)
    with pytest.raises(StartupError, match=r"model_head\.pkl is a pickle from the Hub.*HF_TRUST_REMOTE_CODE=true"):
        load("someone/setfit", **ON_TORCH)
    assert load("someone/setfit", HF_TRUST_REMOTE_CODE="true", **ON_TORCH).ask(TEXTS[0])[0]["label"] == model.predict(
        TEXTS[0]
    )


def test_the_task_for_embeddings_still_gives_them(load, saved):
    model, folder = saved(LogisticRegression(), NUMBERS)
    answer = load(folder, HF_TASK="sentence-embeddings", **ON_TORCH).ask(TEXTS)
    assert answer == close_to({"embeddings": model.encode(TEXTS)})
