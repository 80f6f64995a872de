"""Hold sequences to their grammars on OpenVINO GenAI, by the same masks as on torch."""

from typing import Any

import numpy as np

from sagemaker_hf_inference.core.generation import Token
from sagemaker_hf_inference.generation.generators.base import Sequence
from sagemaker_hf_inference.generation.grammar import Constraint, Mask, dead_end


class StepMasks:
    """Masks the rows of one step's logits, and then checks that each mask reached its own sequence.

    The rows carry no names. OpenVINO GenAI serves its requests oldest first, so they are those of the oldest.
    """

    def __init__(self) -> None:
        self.begin([])

    def begin(self, seqs: list[Sequence | None]) -> None:
        """Name the requests of the next step, oldest first. None stands for one that only reads a prompt."""
        self._seqs, self._rows = seqs, 0
        self._masks: dict[Sequence, Mask] = {}
        self._logprobs: dict[Sequence, Any] = {}  # as its own would be those after the mask

    def __call__(self, logits: Any, bias: Any) -> None:
        self._rows = len(logits)
        for seq, scores, added in zip(self._seqs, logits, bias, strict=False):
            if seq and seq.params.grammar and not seq.is_done:
                try:
                    self._masks[seq] = mask = _mask_for(seq, len(scores))
                except Exception as error:
                    seq.fail(error)
                else:
                    np.putmask(added, ~mask, -np.inf)
                    if seq.logprobs is not None:
                        shifted = scores - scores.max()
                        self._logprobs[seq] = shifted - np.log(np.exp(shifted).sum())

    def check(self, counts: list[int]) -> None:
        """Take how many tokens each request got. Raises if the rows were not theirs."""
        if self._masks and counts != [1] * self._rows + [0] * (len(counts) - self._rows):
            raise RuntimeError("OpenVINO GenAI served its requests out of order")

    def append(self, seq: Sequence, token: int, logprob: float) -> None:
        if seq.params.grammar and not (seq in self._masks and self._masks[seq][token]):
            seq.fail(RuntimeError("OpenVINO GenAI picked a token that the grammar forbids"))
        if seq in self._logprobs:
            logprob = float(self._logprobs[seq][token])
        seq.append(Token(token, None if seq.logprobs is None else logprob))


def _mask_for(seq: Sequence, size: int) -> Mask:
    (constraint,) = (one for one in seq.processors if isinstance(one, Constraint))
    mask = constraint.next_mask(seq.tokens[-1].id if seq.tokens else seq.prompt[-1])[:size]
    if len(seq.tokens) < (seq.params.min_new_tokens or 0):
        mask[seq.params.eos_token_id] = False
    if not mask.any():
        raise dead_end()
    return mask
