"""SetFit: a sentence's embedding, and a small classifier on that."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.coroutines import Coro, run_until_complete
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.files import read_settings
from sagemaker_hf_inference.models.sentence_layout import EMBEDDER, SETFIT_CONFIG, SETFIT_HEAD
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, each_input
from sagemaker_hf_inference.tasks.batched import Items
from sagemaker_hf_inference.tasks.kinds import COMMON, whole
from sagemaker_hf_inference.tasks.parameters import fields_of, struct
from sagemaker_hf_inference.tasks.spec import Source
from sagemaker_hf_inference.tasks.text.long_texts import LONG_TEXT
from sagemaker_hf_inference.tasks.text.pooling import normalized
from sagemaker_hf_inference.tasks.text.sentence_library import Scored, best_first, classified, load_sentence_model
from sagemaker_hf_inference.tasks.text.sentences import LibraryEmbeddings, SentenceEmbeddings

_PARAMETERS = fields_of(struct(COMMON, LONG_TEXT, top_k=whole(), truncation=bool))
_EXAMPLE = '"some text"}, or a list of texts: {"inputs": ["one", "another"]'
_PACKAGES = {"sklearn": "scikit-learn", "joblib": "scikit-learn"}


class Head:
    """The pickled classifier: any of scikit-learn's, or SetFit's own in torch."""

    def __init__(self, folder: Path, vector: Any) -> None:
        """`vector` is any embedding, to try it on."""
        config = read_settings(folder / SETFIT_CONFIG)
        if "spacy_model" in config:
            raise StartupError(
                f"{folder} is half of an aspect-based SetFit model. Load both with AbsaModel in a load_fn."
            )
        self._labels, self._normalizes = config.get("labels"), config.get("normalize_embeddings")
        self._model = _unpickled(folder / SETFIT_HEAD)
        self._is_torch = hasattr(self._model, "forward")
        first = self._call("predict", np.array([vector]))
        self._is_multi_label = first.ndim == 2
        # Without probabilities, as an SVM, it has only its verdict.
        self._has_scores = hasattr(self._model, "predict_proba")
        self._classes = None if self._is_multi_label else getattr(self._model, "classes_", None)
        self.answer([""], [vector], {})

    def answer(self, inputs: Any, vectors: list[Any], parameters: dict[str, Any]) -> Any:
        if not vectors:
            return []
        batch = normalized(np.array(vectors)) if self._normalizes else np.array(vectors)
        verdicts = self._call("predict", batch)
        scores = self._scores(batch) if self._has_scores else [None] * len(batch)
        rows = [self._scored(*pair, wants_all="top_k" in parameters) for pair in zip(verdicts, scores, strict=True)]
        return classified(inputs, rows, {"top_k": None} | parameters if self._is_multi_label else parameters)

    def _scored(self, verdict: Any, scores: Any, *, wants_all: bool) -> Scored:
        chosen = list(map(self._name, np.flatnonzero(verdict) if self._is_multi_label else [verdict]))
        if scores is None:
            return [{"label": name, "score": None} for name in chosen]
        scored = best_first(
            list(map(self._name, range(len(scores)) if self._classes is None else self._classes)), scores
        )
        return scored if wants_all else [one for one in scored if one["label"] in chosen]

    def _scores(self, batch: Any) -> Any:
        scores = self._call("predict_proba", batch)
        return scores[:, :, 1].T if scores.ndim == 3 else scores  # a classifier for each label gives no and yes

    def _name(self, value: Any) -> str:
        return str(self._labels[int(value)] if self._labels and not isinstance(value, str) else value)

    def _call(self, method: str, batch: Any) -> Any:
        if not self._is_torch:
            return np.asarray(getattr(self._model, method)(batch))
        import torch

        with torch.no_grad():
            return getattr(self._model, method)(torch.from_numpy(batch).float()).numpy()


class SetFit(SentenceEmbeddings):
    example, input_fields = _EXAMPLE, ()

    def prepare(self, options: EngineOptions) -> None:
        super().prepare(options)
        self._head = Head(self.layout.folder, np.ones(self.width({}), np.float32))

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        self.estimate_rows(call, each_input(call.inputs), budget)

    def items_of_texts(self, call: Call) -> Items:
        items = self.items_for(each_input(call.inputs), call)
        return Items(items, lambda vectors: self._head.answer(call.inputs, vectors, call.parameters))


class LibrarySetFit(LibraryEmbeddings):
    example, input_fields = _EXAMPLE, ()

    def prepare(self, options: EngineOptions) -> None:
        super().prepare(options)
        self.known_parameters = _PARAMETERS
        probe = run_until_complete(self.embed(["A text."], Call(None, {}, Budget(self.settings))))
        self._head = Head(self.layout.folder, probe.value[0].numpy())

    def answer_in_parts(self, call: Call) -> Coro[Prediction]:
        prediction = yield from self.embed(list(map(self.text, each_input(call.inputs))), call)
        vectors = [one.numpy() for one in prediction.value]
        return replace(prediction, value=self._head.answer(call.inputs, vectors, call.parameters))


def load_setfit(source: Source) -> Task:
    if source.is_from_hub and not source.settings.trust_remote_code:
        raise StartupError(
            f"The model's {SETFIT_HEAD} is a pickle from the Hub, which can run any code on this machine. "
            "If you trust its maker, set HF_TRUST_REMOTE_CODE=true."
        )
    return load_sentence_model(source, EMBEDDER, SetFit, LibrarySetFit, _PARAMETERS)


def _unpickled(file: Path) -> Any:
    if not file.exists():
        raise StartupError(f"{file} is missing, so there are no labels. Save the SetFit model again.")
    try:
        import joblib

        return joblib.load(file)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        package = _PACKAGES.get(module, module)
        raise StartupError(f"{file} needs {package}. Install that, or list it in code/requirements.txt.") from None
