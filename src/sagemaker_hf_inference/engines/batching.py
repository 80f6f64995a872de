"""Split rows, sorted by length, into the sub-batches that an engine runs fastest."""

from collections.abc import Iterator, Sequence

from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, length_of

# Matrix products on a CPU gain nothing past a few hundred rows, and larger activations leave the cache.
_CPU_TOKENS = 1024
_ACCELERATOR_TOKENS = 16384
_TOKENS_IN_A_PICTURE = 200
# Another forward pass costs about as much as this many tokens, for reading the weights once more.
_CPU_PASS_TOKENS = 24
_ACCELERATOR_PASS_TOKENS = 2048


def sub_batches(rows: Sequence[Arrays], engine: Engine, budget: int | None = None) -> Iterator[slice]:
    """Each sub-batch's place in `rows`. `budget` is the most tokens in one."""
    budget = budget or _default_budget(engine)
    pass_cost = _ACCELERATOR_PASS_TOKENS if engine.on_accelerator else _CPU_PASS_TOKENS
    max_rows = 1 if engine.signature.batching == "none" else engine.max_rows or len(rows)
    start = tokens = 0
    for index, row in enumerate(rows):
        length, count = length_of(row) if TOKENS in row else _TOKENS_IN_A_PICTURE, index - start
        padding = length * count - tokens
        if count == 0:
            fits = True
        elif count == max_rows or not _can_join(rows[start], row, engine):
            fits = False
        elif engine.max_rows:  # with fixed shapes, every batch costs the same
            fits = True
        elif engine.skips_padding:  # only attention pays for padding
            fits = tokens + length <= budget and padding <= budget // 2
        else:
            fits = length * (count + 1) <= budget and padding <= pass_cost
        if not fits:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += length
    if rows:
        yield slice(start, len(rows))


def count_sub_batches(rows: float, tokens: float, engine: Engine, budget: int | None = None) -> float:
    """An estimate from a request's totals. Rows with no `tokens` are taken for pictures."""
    max_rows = 1 if engine.signature.batching == "none" else engine.max_rows
    return (
        rows / max_rows if max_rows else (tokens or rows * _TOKENS_IN_A_PICTURE) / (budget or _default_budget(engine))
    )


def run_all(engine: Engine, rows: Sequence[Arrays]) -> list[Arrays]:
    """The outputs for rows that are sorted by length."""
    return [outputs for part in sub_batches(rows, engine) for outputs in engine.run_rows(rows[part])]


def _default_budget(engine: Engine) -> int:
    return _ACCELERATOR_TOKENS if engine.on_accelerator else _CPU_TOKENS


def _can_join(first: Arrays, row: Arrays, engine: Engine) -> bool:
    if TOKENS in row and engine.signature.batching == "any":
        return True
    return all(values.shape == first[name].shape for name, values in row.items())
