"""What a comparison has found so far, in memory that does not grow with the number of records."""

import heapq
import json
import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from itertools import takewhile
from typing import Any

from sagemaker_hf_inference.core.messages import message_in
from sagemaker_hf_inference.tools.answers import Difference
from sagemaker_hf_inference.tools.compare.meaning import Cosine, Meaning, Verdict
from sagemaker_hf_inference.tools.compare.records import Record

_KEPT, _VALUE_LENGTH, _BODY_BYTES = 100, 80, 2000
_OTHER_VALUE = 3  # a severity, above that of any two numbers or vectors
_BINS_IN_A_DECADE, _SMALLEST = 1000, 1e-9


class Outcome(Enum):
    SAME = "Same"
    DIFFERENT = "Different"
    SAMPLED = "Left out, as the model samples"
    REFUSED = "Left out, as both refused them"
    UNANSWERED = "Left out, as no answer was captured"
    UNREADABLE = "Unreadable"


class Histogram:
    """Of numbers from 0 up, to within a quarter of a percent."""

    def __init__(self) -> None:
        self._bins, self.largest = Counter[int](), 0.0

    def __bool__(self) -> bool:
        return bool(self._bins)

    def add(self, value: float) -> None:
        self._bins[round(math.log10(max(value, _SMALLEST)) * _BINS_IN_A_DECADE)] += 1
        self.largest = max(self.largest, value)

    def percentile(self, percent: float) -> float:
        wanted = self._bins.total() * percent / 100
        for number in sorted(self._bins):
            if (wanted := wanted - self._bins[number]) <= 0:
                break
        return 10 ** (number / _BINS_IN_A_DECADE)

    def counts(self, in_a_decade: int) -> Counter[int]:
        """By coarser bins, of which the one numbered 0 starts at 1."""
        coarse = Counter[int]()
        for number, count in self._bins.items():
            coarse[number * in_a_decade // _BINS_IN_A_DECADE] += count
        return coarse


@dataclass(order=True)
class Case:
    """A record that differs. The worst is the greatest, and of equally bad ones the first."""

    severity: tuple[float, int]
    name: str
    summary: str
    request: str
    before: str
    after: str


@dataclass
class Tally:
    new: str
    old: str | None  # None for the captured answers
    meaning: Meaning
    counts: Counter[Outcome] = field(default_factory=Counter)
    firsts: dict[Outcome, str] = field(default_factory=dict)  # a word on the first record of some outcomes
    gaps: Histogram = field(default_factory=Histogram)
    distances: Histogram = field(default_factory=Histogram)  # 1 - cosine
    new_seconds: Histogram = field(default_factory=Histogram)
    old_seconds: Histogram = field(default_factory=Histogram)
    left_out: dict[str, str] = field(default_factory=dict)  # what each such place is
    only_in_numbers: int = 0  # of the records that differ
    stopped: str | None = None  # why not all records were tried
    _worst: list[Case] = field(default_factory=list)

    @property
    def worst(self) -> list[Case]:
        return sorted(self._worst, reverse=True)

    @property
    def has_passed(self) -> bool:
        has_faults = self.counts[Outcome.DIFFERENT] or self.counts[Outcome.UNREADABLE] or self.stopped
        return bool(self.counts[Outcome.SAME]) and not has_faults

    def add(self, outcome: Outcome, record: Record, note: str | None = None) -> None:
        self.counts[outcome] += 1
        if note:
            self.firsts.setdefault(outcome, f"{record.name}: {note[:300]}")

    def add_compared(self, record: Record, verdict: Verdict, before: bytes, after: bytes, note: str = "") -> None:
        self.add(Outcome.DIFFERENT if verdict.differences else Outcome.SAME, record)
        if verdict.gap is not None:
            self.gaps.add(verdict.gap)
        if verdict.cosine is not None:
            self.distances.add(1 - verdict.cosine)
        if verdict.differences:
            worst, others = max(verdict.differences, key=_severity), len(verdict.differences) - 1
            summary = _in_words(worst) + (f", and {others:,} more" if others else "") + note
            if worst.path == ("status",):
                summary += f": {message_in(after if worst.other >= 400 else before)[:300]}"
            self.only_in_numbers += _severity(worst) < _OTHER_VALUE
            severity = _severity(worst), -self.counts[Outcome.DIFFERENT]
            heapq.heappush(
                self._worst, Case(severity, record.name[:300], summary, *map(_start_of, (record.body, before, after)))
            )
            if len(self._worst) > _KEPT:
                heapq.heappop(self._worst)


def _severity(difference: Difference) -> float:
    """A refusal is worse than another label or text, and that is worse than any distance between scores."""
    one, other = difference.one, difference.other
    if isinstance(difference, Cosine):
        return min(max(1 - difference.cosine, abs(difference.ratio - 1)), 2)
    if float in (kinds := {type(one), type(other)}) and kinds <= {int, float} and math.isfinite(one - other):
        return abs(one - other) / max(1, abs(one), abs(other))
    return _OTHER_VALUE + (difference.path == ("status",))


def _in_words(difference: Difference) -> str:
    one, other = difference.one, difference.other
    if isinstance(difference, Cosine):
        return (
            f"{difference.place}: a vector at a cosine of {difference.cosine:.5f}, {difference.ratio:.4g} times as long"
        )
    if isinstance(one, list) and isinstance(other, list):
        return f"{difference.place}: a list of {len(one):,} became one of {len(other):,}"
    if isinstance(one, str) and isinstance(other, str):
        shared = sum(takewhile(bool, map(str.__eq__, one, other)))
        one, other = (f"...{text[shared - 20 :]}" if shared > 40 else text for text in (one, other))
    return f"{difference.place[:200]}: {_shown(one)} became {_shown(other)}"


def _shown(value: Any) -> str:
    if value is ...:
        return "nothing"
    text = f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _VALUE_LENGTH else f"{text[:_VALUE_LENGTH]}..."


def _start_of(body: bytes) -> str:
    if b"\0" in body[:_BODY_BYTES]:
        return f"{len(body):,} bytes that are no text"
    return body[:_BODY_BYTES].decode(errors="replace") + ("..." if len(body) > _BODY_BYTES else "")
