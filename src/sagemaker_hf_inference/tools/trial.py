"""What `optimize` finds out about one engine at one precision."""

from typing import Any

from sagemaker_hf_inference.tools.optimize import Benchmark

Trial = Benchmark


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
