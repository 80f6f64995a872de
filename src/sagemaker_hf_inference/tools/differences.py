"""Compare a script's answers to the same requests, and tell which differences are no part of the answer."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any

from sagemaker_hf_inference.core.messages import Description, EngineUse, Mode, Response
from sagemaker_hf_inference.tools.answers import Difference, Path, drift_of, is_now, unstamped, value_at, value_of

_NUMBER = re.compile(r"(-?\d+\.\d+(?:[eE][-+]?\d+)?)")
_BEFORE_NOW = 1e9
_SAMPLED = "sampled"


@dataclass
class Answers:
    """What one process has made of the samples."""

    description: Description
    count: int  # of the samples
    responses: list[Response]  # to the samples, repeated in the same order
    per_second: float
    shared: list[str]  # the variables that changed under a waiting request
    changed_mode: Mode | None  # as the script changed its model
    waits: int  # the model calls at which a request let others run
    in_training: list[str]  # the layers that are in training mode, where that changes answers
    has_drawn: bool  # any of torch's random numbers

    @property
    def engines(self) -> list[EngineUse]:
        """What ran the model calls."""
        uses = {use: None for one in self.responses if one.usage.running for use in one.usage.running.engines}
        return [use for use in uses if use.name] or list(uses)


class Comparison:
    """Compares later runs with the script's first run alone, and learns what varies even without overlapping."""

    def __init__(self, alone: Answers) -> None:
        self._has_sampled = any(response.usage.generation.has_sampled for response in alone.responses)
        precisions = {use.precision for use in alone.engines or [alone.description.facts.engine]}
        self.drift = max(map(drift_of, precisions))
        self._in_order = list(map(_parts_of, alone.responses))
        self._first = self._in_order[: alone.count]
        self._paths_left_out: set[Path] = set()
        self.left_out: dict[str, str] = {}  # what each place is
        self.unexplained: dict[str, int] = {}  # the places that must not vary, each with the first sample where it did
        self.add_run_alone(alone)

    def add_run_alone(self, run: Answers) -> None:
        for number, difference in self._differences(run):
            if kind := self._kind_of(difference):
                self.left_out.setdefault(difference.place, kind)
                self._paths_left_out.add(difference.path)
            else:
                self.unexplained.setdefault(difference.place, number)

    def changed_in(self, run: Answers) -> list[int]:
        """The samples whose answers differ, other than as they do alone."""
        found = self._differences(run)
        return sorted({number for number, one in found if not (one.place in self.left_out and self._kind_of(one))})

    @property
    def is_complete(self) -> bool:
        """Whether the answers themselves are compared."""
        bodies = (answer["body"] for answer in self._first if answer["status"] < 400)
        return _SAMPLED not in self.left_out.values() and all(
            _has_more_than(one, self._paths_left_out) for one in bodies
        )

    @property
    def sameness(self) -> str:
        if self.is_complete:
            return f"the same answers, within {self.drift:g}"
        return "not known, as the answers themselves were not compared"

    def _differences(self, run: Answers) -> Iterator[tuple[int, Difference]]:
        for (number, first), response in zip(cycle(enumerate(self._first, start=1)), run.responses):
            yield from ((number, one) for one in _differences(first, _parts_of(response), self.drift))

    def _kind_of(self, difference: Difference) -> str | None:
        may_be_sampled = self._has_sampled and difference.path != ("status",)
        return _incidental_kind(difference, self._in_order, self.drift) or (_SAMPLED if may_be_sampled else None)


def _parts_of(response: Response) -> dict[str, Any]:
    return {"status": response.status, "headers": response.headers, "body": value_of(response.body)}


def _differences(one: Any, other: Any, drift: float, path: Path = ()) -> Iterator[Difference]:
    if one == other:
        return
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in one:
            yield from _differences(one[key], other[key], drift, (*path, key))
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        for index, pair in enumerate(zip(one, other, strict=True)):
            yield from _differences(*pair, drift, (*path, index))
    elif not _is_close(one, other, drift):
        yield Difference(path, one, other)


def _incidental_kind(difference: Difference, in_order: Sequence[Any], drift: float) -> str | None:
    """What a value that varies is, if it is no part of the answer. `in_order` are all of one run's answers."""
    one, other = difference.one, difference.other
    if difference.path == ("status",):
        return None
    if is_now(one) and is_now(other):
        return "a timestamp"
    if isinstance(one, str) and isinstance(other, str) and _is_close(unstamped(one), unstamped(other), drift):
        return "a timestamp or an id in it"
    words = difference.words
    if difference.is_of_durations:
        return "a duration"
    if words[-1:] == ["pid"]:
        return "a process id"
    values = [value_at(answer, difference.path) for answer in in_order if answer["status"] < 400]
    if all(type(value) in (int, float) for value in values) and all(a < b for a, b in pairwise(values)):
        return "a counter or a clock"
    # A label's id would repeat.
    is_unique = all(isinstance(value, str | int) for value in values) and len(set(values)) == len(values)
    return "an id" if is_unique and words[-1:] == ["id"] else None


def _has_more_than(value: Any, left_out: set[Path], path: Path = ("body",)) -> bool:
    """Whether any of a body is left to compare."""
    if path in left_out:
        return isinstance(value, str) and unstamped(value).strip() not in ("", value.strip())
    if isinstance(value, dict | list) and value:
        steps = value if isinstance(value, dict) else range(len(value))
        return any(_has_more_than(value[step], left_out, (*path, step)) for step in steps)
    return True


def _is_close(one: Any, other: Any, drift: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        if one > _BEFORE_NOW and is_now(one):  # which would be close to any other time
            return one == other
        return math.isclose(one, other, rel_tol=drift, abs_tol=drift) or (math.isnan(one) and math.isnan(other))
    if one == other or not (isinstance(one, str) and isinstance(other, str)):
        return bool(one == other)
    left, right = _NUMBER.split(one), _NUMBER.split(other)  # as in CSV
    numbers = zip(left[1::2], right[1::2], strict=False)
    return left[::2] == right[::2] and all(_is_close(float(a), float(b), drift) for a, b in numbers)
