"""Stop texts and OpenAI's penalties, in the forms that `generate` takes."""

from collections.abc import Sequence
from typing import Any


class StopTexts:
    """Stops a sequence whose last token completes one of the texts.

    transformers' own criterion first builds a table over the vocabulary, which would hold up every other request.
    """

    def __init__(self, texts: Sequence[str], tokenizer: Any) -> None:
        self._texts, self._tokenizer = texts, tokenizer
        self._reach = max(len(text.encode()) for text in texts) + 4  # tokens, of which each has a byte at least

    def __call__(self, input_ids: Any, scores: Any, **keywords: Any) -> Any:
        return input_ids.new_tensor(list(map(self._completes_a_text, input_ids[:, -self._reach :].tolist()))).bool()

    def _completes_a_text(self, ids: list[int]) -> bool:
        before, after = (self._tokenizer.decode(some, clean_up_tokenization_spaces=False) for some in (ids[:-1], ids))
        known = len(before.rstrip("\ufffd"))
        return any(text in after[max(known - len(text) + 1, 0) :] for text in self._texts)


class Penalties:
    """Lowers the logit of each token that the answer has so far: once for being there, and once for each time."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = presence, frequency
        self._start: int | None = None

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._start = input_ids.shape[1] if self._start is None else self._start
        written = input_ids[:, self._start :]
        counts = scores.new_zeros(scores.shape).scatter_add_(1, written, scores.new_ones(written.shape))
        return scores - self._frequency * counts - self._presence * (counts > 0)
