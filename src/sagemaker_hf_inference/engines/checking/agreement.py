"""How closely an engine's outputs follow the original's, and whether that keeps a precision's promise."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.engines.base import Arrays, CompileError, Engine, length_of, softmax
from sagemaker_hf_inference.engines.batching import run_all

logger = logging.getLogger(__name__)

FP32_DRIFT = 1e-3
_LOGIT_DRIFT = 1e-2  # scripts read logits, in which a confident or shifted score would hide a fault
_SAME_LABEL = {"half": 0.997, "int8": 0.985}
_COSINE = {"half": 0.999, "int8": 0.98}
# Where the original's two best scores are this close, any rounding may swap them.
_TIE = 0.1
_MAX_LEAD_SHIFT = 0.1  # on average; with a shift of 0.07, DistilBERT changes under 1% of SST-2's labels
_WIDE_LEAD = 10  # a shift in a wider one counts in proportion, as a regression's outputs may have any scale
_MAX_ANSWER_BYTES = 400_000_000  # a masked language model gives a vocabulary of them for every token


class Agreement(msgspec.Struct):
    labels: int = 0
    changed: int = 0
    changed_clear: int = 0  # of those, the ones that were no tie in the original
    drift: float = 0.0  # the largest difference in a score, or in an element of a vector
    cosine: float | None = None  # the lowest
    logit_drift: float = 0.0
    token_cosine: float = 1.0  # the lowest of any one token's vectors
    lead_shifts: float = 0.0  # over all labels, the sum of the changes in the best logit's lead over the next

    def holds_for(self, precision: str, *, count_ties: bool = False) -> bool:
        """Whether a precision's promise is kept."""
        if precision == "fp32" or not math.isfinite(self.drift):
            return self.drift <= FP32_DRIFT and self.logit_drift <= _LOGIT_DRIFT
        # A few built-in samples cannot measure a rate, so they get the benefit of the doubt; the user's own do not.
        share = round((1 - _SAME_LABEL[precision]) * self.labels, 6)
        allowed = math.floor(share) if count_ties or self.labels == 1 else math.ceil(share)
        changed = self.changed if count_ties else self.changed_clear
        return changed <= allowed and (self.cosine is None or self.cosine >= _COSINE[precision])

    def risk_at(self, precision: str, *, reads_text: bool) -> str | None:
        """Why other inputs than the samples may break the promise, if they may.

        A rare changed label or bad mean shows on a few samples only by luck. These signs of them show on any.
        """
        if self.lead_shifts > _MAX_LEAD_SHIFT * self.labels:
            return f"the best logit's lead moves by {self.lead_shifts / self.labels:.2f} on average"
        if self.cosine is not None and 1 - self.cosine > (1 - _COSINE[precision]) / 2:
            return f"a cosine of {self.cosine:.4f} leaves no margin"
        if reads_text and self.token_cosine < _COSINE[precision]:  # a short text's mean is little more than one token
            return f"one token's vector has a cosine of {self.token_cosine:.3f}"
        return None

    @property
    def summary(self) -> str:
        parts = [f"{self.labels - self.changed} of {self.labels} labels the same"] if self.labels else []
        if self.cosine is not None:
            parts.append(f"cosine {self.cosine:.4f} or more")
        return ", ".join(parts)

    def reason_at(self, precision: str) -> str:
        """Why an engine passed though labels changed, as a clause to put after the figures. Empty if none did."""
        if not self.changed or precision == "fp32":
            return ". The others were ties, with scores within 0.001" if self.changed else ""
        share = 1 - _SAME_LABEL[precision]
        if self.changed <= round(share * self.labels, 6):
            return f". {precision} may change {share:.1%} of them"
        return (
            f". Of the {self.changed} that changed, {self.changed - self.changed_clear} had the original's two best "
            f"scores within {_TIE}. The built-in inputs are too few to measure a rate, so such near ties do not count "
            f"and {math.ceil(share * self.labels)} more may change. To hold {precision} to {1 - share:.1%}, give your "
            "own inputs in --samples"
        )

    def __str__(self) -> str:
        in_logits = f", and {self.logit_drift:.2g} in logits" if self.drift <= FP32_DRIFT < self.logit_drift else ""
        return f"{self.summary}, drift up to {self.drift:.2g}{in_logits}"


def check(engine: Engine, original: Engine, samples: Sequence[Arrays], *, count_ties: bool = False) -> Agreement:
    """Run the samples on both. Raises CompileError unless the engine keeps the promise of its precision."""
    rows, answers = reference_answers(original, samples)
    agreement = compare(answers, run_all(engine, rows))
    if not agreement.holds_for(engine.precision, count_ties=count_ties):
        raise CompileError(f"its answers differ from the original's ({agreement})")
    log_passed(agreement, engine.precision)
    return agreement


def log_passed(agreement: Any, precision: str) -> None:
    logger.info("Checked against the original model: %s%s", agreement, agreement.reason_at(precision))


def compare(expected: Sequence[Arrays], actual: Sequence[Arrays]) -> Agreement:
    """Compare outputs row by row: the logits if there are any, and else the vectors."""
    agreement = Agreement()
    for original, other in zip(expected, actual, strict=True):
        names = [name for name in original if name.endswith("logits")] or list(original)
        for name in names:
            if original[name].shape != other[name].shape or not np.isfinite(other[name]).all():
                agreement.drift = math.inf
            elif name.endswith("logits"):
                _compare_labels(agreement, _by_label(original[name]), _by_label(other[name]))
                agreement.logit_drift = max(agreement.logit_drift, _relative_drift(original[name], other[name]))
            else:
                # Further vectors, such as an untrained pooler's, are not what embeddings are made of.
                _compare_vectors(agreement, original[name], other[name], is_embedding=name == names[0])
    return agreement


def _by_label(logits: NDArray[Any]) -> NDArray[Any]:
    if logits.shape[-1] == 1:  # a softmax against zero is the sigmoid
        logits = np.concatenate([np.zeros_like(logits), logits], axis=-1)
    return logits.reshape(-1, logits.shape[-1])


def _compare_labels(agreement: Agreement, original: NDArray[Any], other: NDArray[Any]) -> None:
    scores, changed = softmax(original), original.argmax(-1) != other.argmax(-1)
    best_two = np.argpartition(original, -2, axis=-1)[:, -2:]
    gap, lead, new_lead = (np.diff(np.take_along_axis(one, best_two, -1))[:, 0] for one in (scores, original, other))
    agreement.labels += len(original)
    agreement.changed += int(changed.sum())
    agreement.changed_clear += int((changed & (gap > _TIE)).sum())
    agreement.drift = max(agreement.drift, float(np.abs(scores - softmax(other)).max()))
    agreement.lead_shifts += float((np.abs(new_lead - lead) / np.maximum(1, lead / _WIDE_LEAD)).sum())


def _compare_vectors(agreement: Agreement, original: NDArray[Any], other: NDArray[Any], *, is_embedding: bool) -> None:
    agreement.drift = max(agreement.drift, _relative_drift(original, other))
    if is_embedding:
        left, right = (values.reshape(-1, values.shape[-1]) for values in (original, other))
        cosine = _least_cosine(left.mean(0), right.mean(0))
        agreement.cosine = min(cosine, 1.0 if agreement.cosine is None else agreement.cosine)
        agreement.token_cosine = min(agreement.token_cosine, _least_cosine(left, right))


def _least_cosine(left: NDArray[Any], right: NDArray[Any]) -> float:
    sizes = np.linalg.norm(left, axis=-1) * np.linalg.norm(right, axis=-1)
    return float(np.where((left == right).all(-1), 1, (left * right).sum(-1) / np.maximum(sizes, 1e-12)).min())


def _relative_drift(original: NDArray[Any], other: NDArray[Any]) -> float:
    return float((np.abs(original - other) / np.maximum(1, np.abs(original))).max())


def reference_answers(original: Engine, samples: Sequence[Arrays]) -> tuple[list[Arrays], list[Arrays]]:
    """As many of `samples` as memory allows, sorted by length, and the outputs for each one alone."""
    pairs, size = [], 0
    for row in samples:
        answer = original.run_rows([row])[0]
        pairs.append((row, answer))
        size += sum(values.nbytes for values in answer.values())
        if size > _MAX_ANSWER_BYTES:
            break
    pairs.sort(key=lambda pair: length_of(pair[0]))
    return [row for row, _ in pairs], [answer for _, answer in pairs]
