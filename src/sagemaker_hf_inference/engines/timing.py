"""Time engines against one another, on a machine whose speed may change from one second to the next."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from sagemaker_hf_inference.engines.base import Arrays, Engine
from sagemaker_hf_inference.engines.batching import run_all

Clock = Callable[[], float]
_ROUNDS = 7
_FEWEST_ROUNDS, _ENOUGH_SECONDS = 3, 3  # for a slow model
# By which an engine must beat a preferred one. It is above the noise, and OpenVINO takes thrice ONNX Runtime's memory.
_MARGIN = 1.2


def fastest(rates: Mapping[str, float]) -> str:
    """The engine to take, of those whose rates are given in the order of preference."""
    return next(name for name, rate in rates.items() if rate * _MARGIN > max(rates.values()))


def seconds_per_row(engines: Sequence[Engine], rows: Sequence[Arrays], tokens: int, clock: Clock) -> list[float]:
    """What each engine takes for a row, in a batch of about so many tokens and with the lengths of `rows`."""
    rows = sorted(rows, key=engines[0].tokens_in)
    count = int(np.clip(tokens * len(rows) // sum(map(engines[0].tokens_in, rows)), 1, len(rows)))
    batch = [rows[(2 * place + 1) * len(rows) // (2 * count)] for place in range(count)]
    return [seconds / count for seconds in in_turns([partial(run_all, engine, batch) for engine in engines], clock)]


def in_turns(calls: Sequence[Callable[[], object]], clock: Clock) -> list[float]:
    """The seconds that each call takes. They are compared within each round, so that other load weighs on all alike."""
    for call in calls:  # the first call with a shape prepares its kernels
        call()
    rounds: list[list[float]] = []
    while len(rounds) < (_FEWEST_ROUNDS if np.sum(rounds) > _ENOUGH_SECONDS else _ROUNDS):
        taken = [0.0] * len(calls)
        for place in range(len(calls))[:: -1 if len(rounds) % 2 else 1]:
            started = clock()
            calls[place]()
            taken[place] = clock() - started
        rounds.append(taken)
    seconds = np.array(rounds)
    return (np.median(seconds / seconds[:, :1], axis=0) * np.median(seconds[:, 0])).tolist()
