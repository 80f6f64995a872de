"""Where two answers to one request differ, and which differences are no part of the answer."""

import io
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from sagemaker_hf_inference.core.messages import Response

Path = tuple[str | int, ...]  # into an answer's "status", "headers" or "body"

_NUMBER = re.compile(r"(-?\d+\.\d+(?:[eE][-+]?\d+)?)")
_UUID = r"\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b"
_DATE_AND_TIME = r"\b\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?|\b\d\d:\d\d:\d\d(?:[.,]\d+)?"
_STAMP = re.compile(f"{_UUID}|{_DATE_AND_TIME}", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_TIME_WORDS = {"time", "timing", "timings", "timestamp", "latency", "elapsed", "duration", "took", "ms", "seconds"}
_DAY_SECONDS, _BEFORE_NOW = 86_400, 1e9


@dataclass(frozen=True)
class Difference:
    path: Path
    one: Any
    other: Any

    @property
    def place(self) -> str:
        """In words, and the same for all the items of a list."""
        part, *names = (step for step in self.path if isinstance(step, str))
        if part == "headers":
            return f"the header {names[0]}" if names else "the headers"
        return f'the field "{".".join(names)}"' if names else f"the {part}"


def parts_of(response: Response) -> dict[str, Any]:
    return {"status": response.status, "headers": response.headers, "body": _value_of(response.body)}


def differences(one: Any, other: Any, drift: float, path: Path = ()) -> Iterator[Difference]:
    if one == other:
        return
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in one:
            yield from differences(one[key], other[key], drift, (*path, key))
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        for index, pair in enumerate(zip(one, other, strict=True)):
            yield from differences(*pair, drift, (*path, index))
    elif not _is_close(one, other, drift):
        yield Difference(path, one, other)


def incidental_kind(difference: Difference, in_order: Sequence[Any], drift: float) -> str | None:
    """What a value that varies is, if it is known to be beside the answer. `in_order` are all of one run's answers."""
    one, other = difference.one, difference.other
    if difference.path == ("status",):
        return None
    if _is_now(one) and _is_now(other):
        return "a timestamp"
    if isinstance(one, str) and isinstance(other, str) and _is_close(_unstamped(one), _unstamped(other), drift):
        return "a timestamp or an id in it"
    words = [word.lower() for step in difference.path[1:] if isinstance(step, str) for word in _WORD.findall(step)]
    if not _TIME_WORDS.isdisjoint(words) and all(re.fullmatch(r"[\d.e-]+ ?\w{0,7}", str(it)) for it in (one, other)):
        return "a duration"
    if words[-1:] == ["pid"]:
        return "a process id"
    values = [_at(answer, difference.path) for answer in in_order if answer["status"] < 400]
    if all(type(value) in (int, float) for value in values) and all(a < b for a, b in pairwise(values)):
        return "a counter or a clock"
    # A label's id would repeat.
    is_unique = all(isinstance(value, str | int) for value in values) and len(set(values)) == len(values)
    return "an id" if is_unique and words[-1:] == ["id"] else None


def _unstamped(text: str) -> str:
    return _STAMP.sub("", text)


def has_more_than(value: Any, left_out: set[Path], path: Path = ("body",)) -> bool:
    """Whether any of a body is left to compare."""
    if path in left_out:
        return isinstance(value, str) and _unstamped(value).strip() not in ("", value.strip())
    if isinstance(value, dict | list) and value:
        steps = value if isinstance(value, dict) else range(len(value))
        return any(has_more_than(value[step], left_out, (*path, step)) for step in steps)
    return True


def _value_of(body: bytes) -> Any:
    """An array, JSON, lines or events of JSON, or else text in which every byte counts."""
    with suppress(ValueError):
        if body.startswith(b"\x93NUMPY"):
            import numpy as np

            return np.load(io.BytesIO(body), allow_pickle=False).tolist()
        return json.loads(body)
    with suppress(ValueError):
        return [json.loads(line.removeprefix(b"data:")) for line in body.splitlines() if line]
    return body.decode(errors="surrogateescape")


def _at(value: Any, path: Path) -> Any:
    with suppress(LookupError, TypeError):
        for step in path:
            value = value[step]
        return value
    return None


def _is_now(value: Any) -> bool:
    """Whether a value is today's Unix time, in seconds or down to nanoseconds."""
    with suppress(TypeError, ValueError, OverflowError):
        return any(abs(float(value) / 1000**power - time.time()) < _DAY_SECONDS for power in range(4))
    return False


def _is_close(one: Any, other: Any, drift: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        if one > _BEFORE_NOW and _is_now(one):  # any two times are within a share of each other
            return one == other
        return math.isclose(one, other, rel_tol=drift, abs_tol=drift) or (math.isnan(one) and math.isnan(other))
    if one == other or not (isinstance(one, str) and isinstance(other, str)):
        return bool(one == other)
    left, right = _NUMBER.split(one), _NUMBER.split(other)  # as in CSV
    numbers = zip(left[1::2], right[1::2], strict=False)
    return left[::2] == right[::2] and all(_is_close(float(a), float(b), drift) for a, b in numbers)
