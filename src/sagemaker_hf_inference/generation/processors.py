"""Logits processors: which of them a generator may run, and our own for OpenAI's penalties."""

from typing import Any


def is_self_contained(processor: Any) -> bool:
    """Whether a processor or a stopping criterion calls neither a script nor a model, and so may run at any time."""
    is_trusted = type(processor).__module__.startswith(("transformers.", "sagemaker_hf_inference."))
    return is_trusted and not any(hasattr(processor, name) for name in ("model", "_prefix_allowed_tokens_fn"))


class Penalties:
    """Lowers the logit of each token that the answer has so far: once for being there, and once for each time."""

    def __init__(self, presence: float, frequency: float) -> None:
        self.presence, self.frequency = presence, frequency
        self._start: int | None = None

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._start = input_ids.shape[1] if self._start is None else self._start
        new = input_ids[:, self._start :]
        counts = scores.new_zeros(scores.shape).scatter_add_(1, new, scores.new_ones(new.shape))
        return scores - self.frequency * counts - self.presence * (counts > 0)
