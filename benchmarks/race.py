"""Measure several running servers in turns, so that a machine's drift falls on all alike."""

import json
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import uvloop

from benchmarks.contenders import Running, body_for
from sagemaker_hf_inference.tools.bench import Measurement, measure

ROUNDS = 3


@dataclass
class Result:
    per_second: float
    milliseconds: float
    answers: list[Any]


def send(server: Running, requests: Sequence[Any], clients: int) -> Measurement:
    bodies = [body_for(server.contender, request)[0] for request in requests]
    measurement = uvloop.run(measure(server.url, bodies, body_for(server.contender, requests[0])[1], clients))
    if failures := measurement.failures:
        sys.exit(f"{server.contender.name} failed {len(failures)} requests: {failures[0]}")
    return measurement


def race(servers: Sequence[Running], requests: Sequence[Any], clients: int, count: int = ROUNDS) -> dict[str, Result]:
    """For each server, the medians of `count` rounds, after a warm-up."""
    for server in servers:
        send(server, requests[: max(clients, len(requests) // 10)], clients)
    rounds = [[send(server, requests, clients) for server in servers] for _ in range(count)]
    return {
        server.contender.name: Result(
            statistics.median(run.per_second for run in runs),
            statistics.median(run.milliseconds() for run in runs),
            [server.contender.from_body(json.loads(reply.body)) for reply in runs[-1].replies],
        )
        for server, runs in zip(servers, zip(*rounds, strict=True), strict=True)
    }


def summary(answers: list[Any], reference: list[Any]) -> tuple[float, float]:
    """The share of answers whose labels or texts are all the same, and the largest difference of a number in those."""
    drifts = [_drift(one, other) for one, other in zip(answers, reference, strict=True)]
    same = [drift for drift in drifts if drift < math.inf]
    return len(same) / len(drifts), max(same, default=math.inf)


def _drift(one: Any, other: Any) -> float:
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return max(_drift(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return max(map(_drift, one, other), default=0.0)
    if isinstance(one, float) and isinstance(other, float):
        return abs(one - other)
    return 0.0 if one == other else math.inf


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
