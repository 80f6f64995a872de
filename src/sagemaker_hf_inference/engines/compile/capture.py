"""Capture an encoder's CUDA graphs, for the shapes at which they pay, and check them against the model."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.errors import is_out_of_memory
from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.engines.backends import cuda
from sagemaker_hf_inference.engines.backends.cuda_graphs import CudaGraphEngine, Graph
from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.backends.fixed_shape import Shape
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, CompileError, Engine, Signature, first_line, stack
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import compare, reference_answers
from sagemaker_hf_inference.engines.lookups import position_table

logger = logging.getLogger(__name__)

_ROWS = (1, 2, 4, 8, 16, 32, 64)
_TOKENS = (32, 64, 128, 256, 512)
_MAX_TOKENS = 8192  # in all rows
_MAX_BYTES, _SHARE_OF_FREE = 1024 * MIB, 0.1


def graph_engine(model: Any, signature: Signature, samples: Sequence[Arrays], *, may_move: bool) -> Engine:
    """The model on CUDA graphs. Raises CompileError if it cannot be captured, or if they give other answers."""
    import torch

    if torch.is_autocast_enabled(model.device.type):
        raise CompileError("autocast is on, whose copies of the weights do not last")
    can_pad_tokens = signature.batching == "any" and "attention_mask" in signature.inputs
    if signature.batching == "none" or (TOKENS in signature.inputs and not can_pad_tokens):
        raise CompileError("padding would change its answers")
    eager = TorchEngine(model, signature, model.forward)  # as it is now: the engine is about to take its place
    try:
        engine = CudaGraphEngine(model, eager, dict(_graphs(model, eager, samples)), may_move=may_move)
        _check(engine, eager, samples)
    except Exception as error:
        raise CompileError(first_line(error)) from None
    return engine


def _graphs(model: Any, eager: TorchEngine, samples: Sequence[Arrays]) -> Iterator[tuple[Shape, Graph]]:
    """Capture graphs from the smallest shape up, while there is memory and a replay beats the quickest eager pass.

    Past that, the GPU is the slower side, and would only lose time on a graph's padding.
    """
    import torch

    device = model.device
    recorder = cuda.Recorder(device)
    eager_ms = None  # of an eager pass at the smallest shape
    allowed = min(_MAX_BYTES, _SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0])
    before = torch.cuda.memory_reserved(device)
    for shape in _shapes(model, eager.signature):
        batch = stack(_rows_for(samples, shape[0], [shape[1]]), eager.signature)
        try:
            inputs = {name: torch.from_numpy(values).to(device, copy=True) for name, values in batch.items()}
            forward = partial(eager.outputs_for, inputs)
            capture = recorder.capture(forward)
        except Exception as error:
            if eager_ms is not None and is_out_of_memory(error):
                return
            raise
        if eager_ms is None:
            eager_ms = cuda.milliseconds_of(forward, device)
        elif cuda.milliseconds_of(capture.replay, device) > eager_ms:
            return
        yield shape, Graph(inputs, capture)
        if 2 * (torch.cuda.memory_reserved(device) - before) > allowed:  # the next shape may be twice as large
            return


def _shapes(model: Any, signature: Signature) -> list[Shape]:
    if TOKENS not in signature.inputs:
        return [(rows, 0) for rows in _ROWS]
    table = position_table(model)
    longest = table.positions if table else getattr(model.config, "max_position_embeddings", None) or _TOKENS[-1]
    shapes = {(rows, min(tokens, longest)) for rows in _ROWS for tokens in _TOKENS if rows * tokens <= _MAX_TOKENS}
    return sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape[1]))


def _rows_for(samples: Sequence[Arrays], count: int, lengths: Sequence[int]) -> list[Arrays]:
    """`count` of the samples, repeated or cut to each of the lengths in turn."""
    rows = [samples[index % len(samples)] for index in range(count)]
    if TOKENS not in rows[0]:
        return rows
    return [
        {name: np.resize(values, lengths[index % len(lengths)]) for name, values in row.items()}
        for index, row in enumerate(rows)
    ]


def _check(engine: CudaGraphEngine, eager: TorchEngine, samples: Sequence[Arrays]) -> None:
    """Try each graph on other rows than it was captured on, with padding, and then the samples as they are."""
    widths = sorted({tokens for _, tokens in engine.graphs})
    for count, tokens in engine.graphs:
        shortest = max((width for width in widths if width < tokens), default=tokens // 2) + 1
        rows = _rows_for(samples[::-1], count, [shortest, max(shortest // 3, 1)])
        if not (agreement := compare(eager.run_rows(rows), engine.run_rows(rows))).holds_for(engine.precision):
            raise CompileError(f"its answers differ from the original's for {count} rows ({agreement})")
    rows, answers = reference_answers(eager, samples)
    if not (agreement := compare(answers, run_all(engine, rows))).holds_for(engine.precision):
        raise CompileError(f"its answers differ from the original's ({agreement})")
    logger.info("Checked against the original model: %s", agreement)
