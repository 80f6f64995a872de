"""Tell whether two answers mean the same: labels and texts exactly, scores within a tolerance, vectors by cosine."""

import csv
import io
import json
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sagemaker_hf_inference.tools.answers import Difference, Path, drift_of, value_of

_COSINES = {"half": 0.999, "int8": 0.98}  # as the engines promise
_FP32_COSINE = 0.9999
_VECTOR_LENGTH = 32  # the least
_SCORES = ("score", "relevance_score")
_NO_VECTORS = {"score", "scores", "logit", "logits", "logprobs"}
_PIXELS = {"xmin", "ymin", "xmax", "ymax"}  # rounded, so one may move by 1


@dataclass
class Verdict:
    differences: list[Difference] = field(default_factory=list)
    gap: float | None = None  # the largest between two numbers, as a share of them where they are over 1
    cosine: float | None = None  # the lowest between two vectors


@dataclass(frozen=True)
class Cosine(Difference):
    """Between two whole vectors."""

    cosine: float
    ratio: float  # of their lengths


@dataclass(frozen=True)
class Meaning:
    tolerance: float
    min_cosine: float
    ignored: Collection[str] = ()  # names of fields

    @classmethod
    def of(
        cls,
        precisions: Collection[str | None],
        tolerance: float | None,
        min_cosine: float | None,
        ignored: Collection[str],
    ) -> "Meaning":
        """A limit that is not given is the one that the coarsest of the precisions keeps to."""
        drift, cosine = max(map(drift_of, precisions)), min(_COSINES.get(one or "", _FP32_COSINE) for one in precisions)
        return cls(drift if tolerance is None else tolerance, cosine if min_cosine is None else min_cosine, ignored)

    def compare(self, one: bytes, other: bytes, *, is_csv: bool = False) -> Verdict:
        verdict, read = Verdict(), _table_in if is_csv else value_of
        try:
            self._compare(read(one), read(other), ("body",), verdict)
        except (RecursionError, OverflowError):  # which no model's answer causes
            return Verdict([] if one == other else [Difference(("body",), one, other)])
        return verdict

    def _compare(self, one: Any, other: Any, path: Path, verdict: Verdict) -> None:
        if _is_number(one) and _is_number(other):
            if not self._is_close(one, other, path, verdict):
                verdict.differences.append(Difference(path, one, other))
        elif isinstance(one, dict) and isinstance(other, dict):
            self._compare_objects(one, other, path, verdict)
        elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            if _is_vector(one) and _is_vector(other) and _NO_VECTORS.isdisjoint(Difference(path, 0, 0).words):
                self._compare_vectors(one, other, path, verdict)
                return
            for index, pair in enumerate(self._paired(one, other)):
                self._compare(*pair, (*path, index), verdict)
        elif type(one) is not type(other) or one != other:
            verdict.differences.append(Difference(path, one, other))

    def _is_close(self, one: float, other: float, path: Path, verdict: Verdict) -> bool:
        if isinstance(one, int) and isinstance(other, int):  # an offset, an index or a class
            return abs(one - other) <= (path[-1] in _PIXELS)
        if not (math.isfinite(one) and math.isfinite(other)):
            return str(one) == str(other)
        gap = abs(one - other) / max(1, abs(one), abs(other))
        verdict.gap = max(gap, verdict.gap or 0)
        return gap <= self.tolerance

    def _compare_objects(self, one: dict[str, Any], other: dict[str, Any], path: Path, verdict: Verdict) -> None:
        if (first := _zero_shot_ranking(one)) and (second := _zero_shot_ranking(other)):
            one, other = one | {"labels": first, "scores": None}, other | {"labels": second, "scores": None}
        for name in (name for name in one | other if name not in self.ignored):
            if name in one and name in other:
                self._compare(one[name], other[name], (*path, name), verdict)
            else:
                verdict.differences.append(Difference((*path, name), one.get(name, ...), other.get(name, ...)))

    def _compare_vectors(self, one: list[float], other: list[float], path: Path, verdict: Verdict) -> None:
        first, second = np.array(one), np.array(other)
        lengths = float(np.linalg.norm(first)), float(np.linalg.norm(second))
        cosine, ratio = float(first @ second) / math.prod(lengths), lengths[1] / lengths[0]
        verdict.cosine = min(cosine, 1 if verdict.cosine is None else verdict.cosine)
        # A cosine alone would miss that only one of them is normalized.
        if not (cosine >= self.min_cosine - 1e-12 and abs(ratio - 1) <= self.tolerance):
            verdict.differences.append(Cosine(path, one, other, cosine, ratio))

    def _paired(self, one: list[Any], other: list[Any]) -> list[tuple[Any, Any]]:
        """Items by their place. But below the first of a ranking, those that nearly tie may change places."""
        in_order = list(zip(one, other, strict=True))
        if not (score := next((name for name in _SCORES if _is_ranking(one, name) and _is_ranking(other, name)), None)):
            return in_order
        first, second = ({self._identity(item): item for item in items} for items in (one, other))
        if len(first) < len(one) or len(second) < len(other) or next(iter(first)) != next(iter(second)):
            return in_order
        # The same goes for the last place in a top k, and those that just missed it.
        left = [item[score] - other[-1][score] for name, item in first.items() if name not in second]
        entered = [item[score] - one[-1][score] for name, item in second.items() if name not in first]
        if any(abs(gap) > self.tolerance for gap in left + entered):
            return in_order
        return [(item, second.get(name, item)) for name, item in first.items()]

    def _identity(self, item: dict[str, Any]) -> str:
        kept = {name: value for name, value in item.items() if name not in self.ignored and type(value) is not float}
        return json.dumps(kept, sort_keys=True)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_vector(values: list[Any]) -> bool:
    """Scores have one sign, and an embedding has both."""
    is_numbers = len(values) >= _VECTOR_LENGTH and float in (kinds := set(map(type, values))) and kinds <= {int, float}
    return is_numbers and math.isfinite(sum(values)) and min(values) < -1e-30 and max(values) > 1e-30


def _is_ranking(items: list[Any], score: str) -> bool:
    if len(items) < 2 or not all(isinstance(item, dict) and type(item.get(score)) is float for item in items):
        return False
    return (scores := [item[score] for item in items]) == sorted(scores, reverse=True)


def _zero_shot_ranking(answer: dict[str, Any]) -> list[dict[str, Any]] | None:
    labels, scores = answer.get("labels"), answer.get("scores")
    if "sequence" in answer and isinstance(labels, list) and isinstance(scores, list) and len(labels) == len(scores):
        return [{"label": label, "score": score} for label, score in zip(labels, scores, strict=True)]
    return None


def _table_in(body: bytes) -> Any:
    """Rows of values, by their columns' names if the first row has such."""
    try:
        rows = list(csv.reader(io.StringIO(body.decode("utf-8-sig", "surrogateescape"), newline="")))
    except csv.Error:
        return value_of(body)
    names, *data = [list(map(_value_in, row)) for row in rows if row] or [[]]
    is_header = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    if is_header and data and all(len(row) == len(names) for row in data):
        return [dict(zip(names, row, strict=True)) for row in data]
    return [names, *data]


def _value_in(cell: str) -> Any:
    with suppress(ValueError):
        return cell if isinstance(value := json.loads(cell), str) else value
    return cell
