"""Find out by trial which outputs have an axis of tokens, and which rows may share a batch."""

from collections.abc import Sequence

import numpy as np

from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, length_of, stack
from sagemaker_hf_inference.engines.checking.agreement import compare
from sagemaker_hf_inference.errors import InputError, is_out_of_memory, raised_in


def probe(engine: Engine, samples: Sequence[Arrays]) -> None:
    """Fill in the engine's signature by running it on the shortest of `samples` and on a longer one."""
    signature, by_length = engine.signature, sorted(samples, key=length_of)
    short = by_length[0]
    longer = next((row for row in by_length if length_of(row) > length_of(short) + 2), by_length[-1])
    if TOKENS in short:
        if length_of(longer) == length_of(short):
            longer = {name: np.insert(values, 1, values[1]) for name, values in short.items()}
        first, second = (engine.run(stack([row], signature)) for row in (short, longer))
        signature.per_token = [name for name in signature.outputs if first[name].shape != second[name].shape]
    else:
        signature.shapes = {name: short[name].shape for name in signature.inputs}
    alone = engine.run_rows([short])
    if not _keeps_answer(engine, alone, [short, longer]):
        signature.batching = "equal" if _keeps_answer(engine, alone, [short, short]) else "none"


def _keeps_answer(engine: Engine, alone: list[Arrays], batch: list[Arrays]) -> bool:
    try:
        outputs = engine.run_rows(batch)
    except Exception as error:
        if not is_refusal(error):
            raise
        return False
    return compare(alone, outputs[:1]).holds_for(engine.precision)


def is_refusal(error: Exception) -> bool:
    """Whether the model turned its inputs down, as one with no padding token does a batch.

    Each framework has its own errors for that, so it is told by exclusion: not from our code, nor for lack of memory.
    """
    is_ours = raised_in(error).startswith(__package__.partition(".")[0])
    return isinstance(error, InputError) or not (is_ours or is_out_of_memory(error))
