"""Split rows, sorted by length, into the sub-batches that an engine runs fastest, and pad those to a shape."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.base import TOKENS, TOKENS_IN_A_PICTURE, Arrays, Engine, Signature

Shape = tuple[int, int]  # rows and tokens; pictures have no tokens

# Matrix products on a CPU gain nothing past a few hundred rows, and larger activations leave the cache.
_CPU_TOKENS = 1024
_PACKED_TOKENS = 512  # so a long text runs alone, where attention needs neither padding nor a mask
_ACCELERATOR_TOKENS = 16384
# Another forward pass costs about as much as this many tokens, for reading the weights once more.
_CPU_PASS_TOKENS = 24
_ACCELERATOR_PASS_TOKENS = 2048
_SCORES_IN_A_TOKEN = 170  # where only attention pays for padding, so many of its scores count as a token


def sub_batches(rows: Sequence[Arrays], engine: Engine, budget: int | None = None) -> Iterator[slice]:
    """Each sub-batch's place in `rows`. `budget` is the most tokens in one."""
    budget = budget or default_budget(engine)
    pass_cost = _ACCELERATOR_PASS_TOKENS if engine.on_accelerator else _CPU_PASS_TOKENS
    max_rows = _max_rows(engine)
    start = tokens = 0
    for index, row in enumerate(rows):
        length = engine.tokens_in(row)
        count = index - start  # of the rows already in the sub-batch
        padding = length * count - tokens
        if count == 0:
            fits = True
        elif count == max_rows or not engine.can_join(rows[start], row):
            fits = False
        elif engine.max_rows:  # with fixed shapes, every batch costs the same
            fits = True
        elif engine.skips_padding:
            fits = tokens + length <= budget and padding * length <= pass_cost * _SCORES_IN_A_TOKEN
        else:
            fits = length * (count + 1) <= budget and padding <= pass_cost
        if not fits:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += length
    if rows:
        yield slice(start, len(rows))


def count_sub_batches(rows: float, tokens: float, engine: Engine, budget: int | None = None) -> float:
    """Estimate the sub-batches of a request from its totals. Rows with no `tokens` are taken for pictures."""
    if max_rows := _max_rows(engine):
        return rows / max_rows
    return (tokens or rows * TOKENS_IN_A_PICTURE) / (budget or default_budget(engine))


def run_all(engine: Engine, rows: Sequence[Arrays], budget: int | None = None) -> list[Arrays]:
    """The outputs for each of any number of rows, which run by length."""
    order = sorted(range(len(rows)), key=lambda index: engine.tokens_in(rows[index]))
    by_length = [rows[index] for index in order]
    outputs = (own for part in sub_batches(by_length, engine, budget) for own in engine.run_rows(by_length[part]))
    by_index = dict(zip(order, outputs, strict=True))
    return [by_index[index] for index in range(len(rows))]


def default_budget(engine: Engine) -> int:
    if engine.on_accelerator:
        return _ACCELERATOR_TOKENS
    return _PACKED_TOKENS if engine.skips_padding else _CPU_TOKENS


def _max_rows(engine: Engine) -> int | None:
    return 1 if engine.signature.batching == "none" else engine.max_rows


def shape_of(batch: Arrays) -> Shape:
    return len(next(iter(batch.values()))), batch[TOKENS].shape[1] if TOKENS in batch else 0


def pad_to(batch: Arrays, shape: Shape, signature: Signature) -> Arrays:
    """A batch padded to `shape`: with padding tokens on the right, and copies of its last row below."""
    rows, tokens = shape_of(batch)
    padded = {}
    for name in signature.inputs:
        values = batch[name]
        if tokens:
            padded[name] = np.full(shape, signature.pad_id if name == TOKENS else 0, values.dtype)
            padded[name][:rows, :tokens] = values
        else:
            padded[name] = np.empty((shape[0], *values.shape[1:]), values.dtype)
            padded[name][:rows] = values
        padded[name][rows:] = padded[name][rows - 1]  # attention over nothing but padding can give NaN
    return padded


def trim_to(outputs: Mapping[str, Any], shape: Shape, signature: Signature) -> dict[str, Any]:
    """The part of a padded batch's outputs, arrays or tensors, that is for a batch of `shape`."""
    rows, tokens = shape
    return {
        name: outputs[name][:rows, :tokens] if name in signature.per_token else outputs[name][:rows]
        for name in signature.outputs
    }
