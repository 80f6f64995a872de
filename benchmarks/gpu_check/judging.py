"""Whether a server's answers are those that the CPU gives at fp32."""

from typing import Any

import numpy as np
import torch

_FP32_DRIFT, _HALF_COSINE = 1e-2, 0.999
_FP32_LOSS, _HALF_LOSS = 2e-3, 0.05  # in log probability: of any token, and of the mean one


class CheckFailedError(SystemExit):
    """As the benchmarks' helpers fail, so that the server's log is added to it."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CheckFailedError(otherwise)


def same_vectors(answers: Any, reference: Any, *, is_half: bool = False, tells_apart: bool = True) -> str:
    """Random weights give similar vectors for all inputs, so each must also be nearest to its own."""
    ours, theirs = np.array(answers), np.array(reference)
    drift = np.abs(ours - theirs).max()
    cosine = ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()
    figures = f"{len(ours)} answers, drift {drift:.1e}, cosine {cosine:.5f}"
    require(cosine >= _HALF_COSINE if is_half else drift <= _FP32_DRIFT, figures)
    nearest = np.linalg.norm(ours[:, None] - theirs[None], axis=2).argmin(1)
    require(not tells_apart or nearest.tolist() == list(range(len(ours))), f"{figures}, but some are another input's")
    return figures


def same_choices(model: Any, prompts: list[list[int]], written: list[list[int]], *, is_half: bool) -> str:
    """The CPU scores each token that was written. Whole texts would part for good at the first near tie."""
    losses = []
    for prompt, new in zip(prompts, written, strict=True):
        with torch.no_grad():
            if model.config.is_encoder_decoder:
                logits = model(torch.tensor([prompt]), labels=torch.tensor([new])).logits[0]
            else:
                logits = model(torch.tensor([prompt + new[:-1]]), logits_to_keep=len(new)).logits[0]
        losses += (logits.max(-1).values - logits[range(len(new)), new]).tolist()
    figures = f"{len(losses)} tokens, mean loss {np.mean(losses):.1e}, largest {max(losses):.1e}"
    require(np.mean(losses) <= _HALF_LOSS if is_half else max(losses) <= _FP32_LOSS, figures)
    return figures
