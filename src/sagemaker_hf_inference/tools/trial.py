"""What `optimize` finds out about one engine at one precision."""

from typing import Any

import msgspec


class Trial(msgspec.Struct):
    engine: str
    precision: str
    failure: str | None = None
    milliseconds: float = 0  # for a row alone
    per_second: float = 0  # in batches
    same: str = ""  # how its answers agree with the original's, in words
    drift: float = 0
    folders: list[str] = []
    generates: bool = False  # the figures are then for a new token, not a row


def agreed(trial: Trial, agreements: list[Any]) -> Trial:
    """The trial, with how each of its models agrees with the original, and why that is enough."""
    trial.same = "; ".join(one.summary + one.reason_at(trial.precision) for one in agreements)
    trial.drift = max(one.drift for one in agreements)
    return trial


def timed(trial: Trial, speeds: list[tuple[float, float]]) -> Trial:
    """The trial, with the seconds that each of its models takes alone and in batches."""
    trial.milliseconds = 1000 * sum(alone for alone, _ in speeds)
    trial.per_second = 1 / sum(batched for _, batched in speeds)
    return trial
