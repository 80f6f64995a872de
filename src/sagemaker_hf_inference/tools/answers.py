"""Read an answer as values, and name the places and kinds of those that are no part of its meaning."""

import io
import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Path = tuple[str | int, ...]  # into an answer's "status", "headers" or "body"

_UUID = r"\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b"
_DATE_AND_TIME = r"\b\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?|\b\d\d:\d\d:\d\d(?:[.,]\d+)?"
_STAMP = re.compile(f"{_UUID}|{_DATE_AND_TIME}", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_TIME_WORDS = {"time", "timing", "timings", "timestamp", "latency", "elapsed", "duration", "took", "ms", "seconds"}
_DAY_SECONDS = 86_400
_DRIFT = {"half": 0.02, "int8": 0.05}  # the other rows of a batch change a score by rounding
_FP32_DRIFT = 1e-3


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

    @property
    def words(self) -> list[str]:
        """Those in the names along its path, in lower case."""
        return [word.lower() for step in self.path[1:] if isinstance(step, str) for word in _WORD.findall(step)]

    @property
    def is_of_durations(self) -> bool:
        values = (self.one, self.other)
        is_named_so = not _TIME_WORDS.isdisjoint(self.words)
        return is_named_so and all(re.fullmatch(r"[\d.e-]+ ?\w{0,7}", str(value)) for value in values)


def drift_of(precision: str | None) -> float:
    """How far a score may move."""
    return _DRIFT.get(precision or "", _FP32_DRIFT)


def unstamped(text: str) -> str:
    return _STAMP.sub("", text)


def value_of(body: bytes) -> Any:
    """An array, JSON, lines or events of JSON, or else text in which every byte counts."""
    with suppress(ValueError):
        if body.startswith(b"\x93NUMPY"):
            import numpy as np

            return np.load(io.BytesIO(body), allow_pickle=False).tolist()
        return json.loads(body)
    with suppress(ValueError):
        return [json.loads(line.removeprefix(b"data:")) for line in body.splitlines() if line]
    return body.decode(errors="surrogateescape")


def value_at(value: Any, path: Path) -> Any:
    with suppress(LookupError, TypeError):
        for step in path:
            value = value[step]
        return value
    return None


def is_now(value: Any) -> bool:
    """Whether a value is today's Unix time, in seconds or down to nanoseconds."""
    with suppress(TypeError, ValueError, OverflowError):
        return any(abs(float(value) / 1000**power - time.time()) < _DAY_SECONDS for power in range(4))
    return False
