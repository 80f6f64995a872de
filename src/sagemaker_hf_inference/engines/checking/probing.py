"""Find out by trial which outputs have an axis of tokens, and which rows may share a batch."""

from collections.abc import Sequence

import numpy as np

from sagemaker_hf_inference.core.errors import InputError, is_out_of_memory, raised_in
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, length_of, stack
from sagemaker_hf_inference.engines.checking.agreement import compare

_FEW_TOKENS = 8  # any model reads more


def probe(engine: Engine, samples: Sequence[Arrays]) -> None:
    """Fill in the engine's signature by running it on a short row and on a longer one."""
    signature = engine.signature
    short, longer = _short_and_longer(samples)
    if TOKENS in short:
        first, second = (engine.run(stack([row], signature)) for row in (short, longer))
        signature.per_token = [name for name in signature.outputs if first[name].shape != second[name].shape]
    else:
        signature.shapes = {name: short[name].shape for name in signature.inputs}
    alone = engine.run_rows([short])
    if not _keeps_answer(engine, alone, [short, longer]):
        signature.batching = "equal" if _keeps_answer(engine, alone, [short, short]) else "none"


def _short_and_longer(samples: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
    """Two of the samples. If all texts have one length, the other row is made by dropping or repeating a token."""
    by_length = sorted(samples, key=length_of)
    short = by_length[0]
    length = length_of(short)
    longer = next((row for row in by_length if length_of(row) > length + 2), by_length[-1])
    if TOKENS not in short or length_of(longer) > length:
        return short, longer
    if length > _FEW_TOKENS:  # they may all have been truncated to the most that the model reads
        return {name: np.delete(values, 1) for name, values in short.items()}, longer
    return short, {name: np.insert(values, length // 2, values[length // 2]) for name, values in short.items()}


def probe_batching(engine: Engine, rows: Sequence[Arrays]) -> None:
    """Narrow which rows may share a batch until `rows`, which differ in length, keep their own answers."""
    signature, alone = engine.signature, engine.run_each(rows)
    if signature.batching == "any" and all(engine.can_join(rows[0], row) for row in rows):
        if _keeps_answer(engine, alone, rows):
            return
        signature.batching = "equal"
    if not _keeps_answer(engine, alone[:1], [rows[0], rows[0]]):
        signature.batching = "none"


def computes_padding(engine: Engine, original: Engine, rows: Sequence[Arrays]) -> bool:
    """Whether an engine also gives the original's outputs at padded positions, however far from the text."""
    signature, row, longest = original.signature, min(rows, key=length_of), max(map(length_of, rows))
    if not signature.per_token or "attention_mask" not in signature.inputs:
        return True
    batch = stack([row, {name: np.resize(values, longest) for name, values in row.items()}], signature)
    first = {name: values[:1] for name, values in batch.items()}
    expected, actual = (
        {name: one.run(first)[name][0] for name in signature.per_token[:1]} for one in (original, engine)
    )
    return compare([expected], [actual]).holds_for(engine.precision)


def _keeps_answer(engine: Engine, alone: list[Arrays], batch: Sequence[Arrays]) -> bool:
    try:
        outputs = engine.run_rows(batch)
    except Exception as error:
        if not is_refusal(error):
            raise
        return False
    return compare(alone, outputs[: len(alone)]).holds_for(engine.precision)


def is_refusal(error: Exception) -> bool:
    """Whether the model turned its inputs down, as one with no padding token does a batch.

    Each framework has its own errors for that, so it is told by exclusion: not from our code, nor for lack of memory.
    """
    is_ours = raised_in(error).startswith(__package__.partition(".")[0])
    return isinstance(error, InputError) or not (is_ours or is_out_of_memory(error))
