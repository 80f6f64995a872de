"""How much of the machine's rate of matrix multiplication reaches a server's callers."""

import tempfile
import timeit
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from benchmarks.contenders import Running
from benchmarks.race import ROUNDS, send
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.engines.backends.onnx import OnnxRuntimeSession
from sagemaker_hf_inference.engines.compile.graphs.builder import GraphBuilder


def print_share(server: Running, requests: Sequence[Any], clients: int, model: Path) -> None:
    """For a DistilBERT that classifies texts, or answers questions."""
    from transformers import AutoConfig, AutoTokenizer

    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    work = mean(_operations(config, tokenizer, request["inputs"]) for request in requests)
    peaks, served = [], []
    for _ in range(ROUNDS):
        peaks.append(matrix_rate(config.dim, config.hidden_dim))
        served.append(work * send(server, requests, clients).per_second / 1e9)
    share = median(one / peak for one, peak in zip(served, peaks, strict=True))
    rates = f"{median(served):.0f} GFLOP/s served, {median(peaks):.0f} in a bare matrix product"
    print(f"\n{server.contender.name}: {rates}; {share:.0%}")


def _operations(config: Any, tokenizer: Any, inputs: str | dict[str, str]) -> float:
    """The multiplications and additions that an answer needs. The last layer is needed only where it is read."""
    if isinstance(inputs, str):
        windows = [(len(tokenizer(inputs)["input_ids"]), 1)]
    else:  # as the pipeline cuts them
        cut = {"max_length": 384, "stride": 128, "truncation": "only_second", "return_overflowing_tokens": True}
        encodings = tokenizer(inputs["question"], inputs["context"], **cut).encodings
        windows = [(len(one), 1 + one.sequence_ids.count(1)) for one in encodings]

    def layer(tokens: int, read: int) -> int:
        keys_and_values = 2 * config.dim**2
        rest = 2 * config.dim**2 + 2 * config.dim * config.hidden_dim + 2 * config.dim * tokens
        return 2 * (tokens * keys_and_values + read * rest)

    return sum((config.n_layers - 1) * layer(tokens, tokens) + layer(tokens, read) for tokens, read in windows)


def matrix_rate(width: int, outputs: int) -> float:
    """GFLOP/s of nothing but one large product, in the runtime that we serve with; NumPy's is slower."""
    with tempfile.TemporaryDirectory() as scratch:
        graph, rows = GraphBuilder(Path(scratch, "product.onnx")), {"x": np.ones((2048, width), np.float32)}
        weights = graph.constant(np.ones((width, outputs), np.float32))
        graph.output("y", graph.op("MatMul", graph.input("x", ["rows", width], is_float=True), weights))
        graph.save()
        session = OnnxRuntimeSession(Path(scratch, "product.onnx"), "fp32", hardware.cpu_count())
        seconds = median(timeit.repeat(lambda: session.run(rows, ["y"]), number=1, repeat=50))
    return 2 * rows["x"].size * outputs / seconds / 1e9
