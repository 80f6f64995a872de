"""From a model's answer to that of Text Embeddings Inference. A script may have answered anything, so it is checked."""

import json
import math
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import require_width

WRONG_MODEL = 424

_Vector = Annotated[list[float], msgspec.Meta(min_length=1)]


class SparseValue(msgspec.Struct):
    index: int
    value: float


class _SparseVector(msgspec.Struct):
    """One of the model's sparse answers."""

    indices: list[int]
    values: list[float]


class Rank(msgspec.Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


class Label(msgspec.Struct):
    label: str | int
    score: float


class _Scored(msgspec.Struct):
    """One of the model's answers for reranking."""

    score: float
    index: int | None = None
    label: Any = None


def write_vectors(count: int, dimensions: int | None, normalize: bool, answers: list[Any]) -> list[list[float]]:
    """The dense vector for each text. They are cut and normalized here, so that a script's are too."""
    vectors = _rows(_embeddings_in(answers), _Vector, count, "one dense vector for each text")
    require_width(dimensions, len(vectors[0]))
    vectors = [vector[:dimensions] for vector in vectors]
    return list(map(_normalized, vectors)) if normalize else vectors


def write_sparse(count: int, answers: list[Any]) -> list[list[SparseValue]]:
    rows = _rows(_embeddings_in(answers), _SparseVector | list[SparseValue], count, "a sparse vector for each text")
    if any(isinstance(one, _SparseVector) and len(one.indices) != len(one.values) for one in rows):
        raise _wrong_answer('as many "values" as "indices"')
    return [one if isinstance(one, list) else list(map(SparseValue, one.indices, one.values)) for one in rows]


def write_token_vectors(count: int, is_plain: bool, answers: list[Any]) -> list[list[list[float]]]:
    """feature-extraction, which `is_plain`, gives each text a batch of its own."""
    kind = tuple[list[_Vector]] if is_plain else list[_Vector]
    rows = _rows(_embeddings_in(answers), kind, count, "a vector for each token")
    return [row[0] for row in rows] if is_plain else rows


def _embeddings_in(answers: list[Any]) -> Any:
    return answers[0].get("embeddings") if isinstance(answers[0], dict) else answers[0]


def _normalized(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


def write_similarities(count: int, answers: list[Any]) -> list[float]:
    answer = answers[0].get("similarities") if isinstance(answers[0], dict) else answers[0]
    return _rows(answer, float, count, "a similarity for each sentence")


def write_ranks(count: int, top_n: int | None, texts_as_json: str | None, answers: list[Any]) -> list[Rank]:
    rows = _rows(answers[0], _Scored | tuple[_Scored], count, "a score for each text")
    scored = [row[0] if isinstance(row, tuple) else row for row in rows]
    # A classifier answers in the texts' order. From any other model, the order says nothing.
    indices = [place if one.index is None and one.label is not None else one.index for place, one in enumerate(scored)]
    if set(indices) != set(range(count)):
        raise _wrong_answer('each text\'s "index" beside its score')
    texts = json.loads(texts_as_json) if texts_as_json else [None] * count
    found = [Rank(index, one.score, texts[index]) for index, one in zip(indices, scored, strict=True)]
    return sorted(found, key=lambda rank: (-rank.score, rank.index))[:top_n]


def write_labels(count: int, is_single: bool, answers: list[Any]) -> Any:
    _rows(answers[0], Label | list[Label], count, "labels with scores for each input")  # a script's other fields stay
    ordered = [sorted(row if isinstance(row, list) else [row], key=lambda one: -one["score"]) for row in answers[0]]
    return ordered[0] if is_single else ordered


def _rows(answer: Any, kind: Any, count: int, wanted: str) -> list[Any]:
    """The model's answer as a `kind` for each input."""
    with suppress(msgspec.ValidationError):
        if len(rows := msgspec.convert(answer, list[kind])) == count:
            return rows
    raise _wrong_answer(wanted)


def _wrong_answer(wanted: str) -> InferenceError:
    return InferenceError(
        f"This route needs {wanted}, and the model gives another answer. Use /invocations.", WRONG_MODEL
    )
