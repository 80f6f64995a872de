"""`Scorer`. It runs in a process of its own, as it changes the libraries that the references come from."""

import multiprocessing
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu_check import folders
from benchmarks.gpu_check.folders import HAS_GPU
from benchmarks.gpu_check.judging import require, same_vectors
from benchmarks.gpu_check.serving import ALL_SCORES, DEVICE, LENGTHS, Findings, Timing, median_seconds, on_cpu, scores
from sagemaker_hf_inference import Scorer


def batches(scratch: Path) -> Findings:
    folder, texts = folders.bert(scratch), folders.texts(LENGTHS + [20] * 50)
    timed = folders.texts([126] * (8192 if HAS_GPU else 64))
    with multiprocessing.get_context("spawn").Pool(1) as process:
        running = process.apply_async(_score, (folder, texts, timed))
        reference = [scores(one) for one in on_cpu("text-classification", folder)(texts, **ALL_SCORES)]
        scored, rate, gpu_bytes = running.get()
    require(bool(gpu_bytes) == HAS_GPU, "the model is not on the GPU")
    require([bool(error) for error in scored["error"]] == [False] * len(texts) + [True], f"errors: {scored['error']}")
    yield f"beside a bad row, {same_vectors(list(map(scores, scored['prediction'][:-1])), reference, is_half=True)}"
    dtype = torch.float16 if HAS_GPU else torch.float32
    pipeline = transformers.pipeline("text-classification", str(folder), device=DEVICE, dtype=dtype)
    seconds = median_seconds(lambda some: pipeline(some, batch_size=64), [timed[:512]] * 3) / len(timed[:512])
    yield Timing("128 tokens, half precision", "texts/s", rate, 1 / seconds, "a pipeline on batches of 64")


def _score(folder: Path, texts: list[str], timed: list[str]) -> tuple[Any, float, int]:
    flags = {"precision": "half", "engine": None if HAS_GPU else "torch"}
    scored = Scorer(folder, parameters=ALL_SCORES, **flags)({"text": [*texts, None]})
    scorer = Scorer(folder, **flags)
    return scored, len(timed) / median_seconds(scorer, [{"text": timed}] * 3), torch.cuda.memory_allocated()
