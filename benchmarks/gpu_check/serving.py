"""What the parts share. Each yields a line for each thing that it has found right, and a Timing for each speed."""

import json
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import contenders
from benchmarks.contenders import Running
from benchmarks.gpu_check.folders import HAS_GPU
from benchmarks.gpu_check.judging import require
from benchmarks.race import send

DEVICE = "cuda" if HAS_GPU else "cpu"
ENCODER_ENGINE = "cuda-graphs" if HAS_GPU else "torch"
LENGTHS = [1, 5, 29, 30, 31, 62, 63, 100, 126, 127, 200, 254, 300, 510]  # on both sides of the graphs' widths
ALL_SCORES = {"top_k": 32, "function_to_apply": "none"}


@dataclass(frozen=True)
class Timing:
    what: str
    unit: str
    ours: float
    theirs: float
    against: str = "a pipeline"
    aim: float | None = None

    def __str__(self) -> str:
        gain = self.theirs / self.ours if self.unit == "ms" else self.ours / self.theirs
        aim = f", and the aim is {self.aim}x" if self.aim and HAS_GPU else ""
        return (
            f"{self.what}: {self.ours:.5g} {self.unit}, against {self.theirs:.5g} for {self.against}. {gain:.1f}x{aim}"
        )


Findings = Iterator[str | Timing]


@contextmanager
def serving(folder: Path, request: Any, engine: str, *flags: str) -> Iterator[Running]:
    """One worker, which must have come to the engine by itself on a GPU. On a CPU it is named, to take the same way."""
    flags = ("--workers", "1", *flags, *(() if HAS_GPU else ("--engine", engine)))
    environ = {"SAGEMAKER_HF_CPU_FALLBACK": str(not HAS_GPU), "PYTHONDONTWRITEBYTECODE": ""}
    with contenders.started(contenders.ours("the server", folder, *flags, **environ), request) as server:
        log = server.log.read_text()
        require(("The workers' GPUs" in log) == HAS_GPU, "torch and nvidia-smi differ on whether there is a GPU")
        require(bool(re.search(rf"\bon {engine}, ", log)), f"it does not run on {engine}")
        yield server
        fallen_back = re.search(r".*(take turns on|is repeated on|which is slower).*", server.log.read_text())
        require(not fallen_back, f"it has fallen back: {fallen_back and fallen_back[0]}")


def answers(server: Running, requests: Sequence[Any], clients: int) -> list[Any]:
    return [json.loads(reply.body) for reply in send(server, requests, clients).replies]


def on_cpu(task: str, folder: Path) -> Any:
    return transformers.pipeline(task, str(folder), device="cpu", dtype=torch.float32)


def scores(answer: list[dict[str, Any]]) -> list[float]:
    return [one["score"] for one in sorted(answer, key=lambda one: one["label"])]


def median_seconds(call: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """After a call for a warm-up."""
    times = []
    for one in [inputs[0], *inputs]:
        began = time.perf_counter()
        call(one)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])
