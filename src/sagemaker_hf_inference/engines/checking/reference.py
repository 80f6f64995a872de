"""The original's answers, to compare an engine's with."""

from collections.abc import Sequence

from sagemaker_hf_inference.engines.base import Arrays, Engine, length_of

_MAX_ANSWER_BYTES = 400_000_000  # a masked language model gives a vocabulary of them for every token


def reference_answers(original: Engine, samples: Sequence[Arrays]) -> tuple[list[Arrays], list[Arrays]]:
    """As many of `samples` as memory allows, sorted by length, and the outputs for each one alone."""
    pairs, size = [], 0
    for row in samples:
        answer = original.run_rows([row])[0]
        pairs.append((row, answer))
        size += sum(values.nbytes for values in answer.values())
        if size > _MAX_ANSWER_BYTES:
            break
    pairs.sort(key=lambda pair: length_of(pair[0]))
    return [row for row, _ in pairs], [answer for _, answer in pairs]
