"""Texts longer than the model reads: clip them, or for `long_text` split them into windows and combine the results.

A text is clipped before it is tokenized, as that takes 200 bytes of memory for each character.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import require_encodable
from sagemaker_hf_inference.tasks.parameters import struct

LONG_TEXT = struct(long_text=Literal["mean", "max"])

_SPARE_TOKENS = 128  # the word at the cut may be tokenized otherwise than in the whole text
_CHARACTERS_PER_TOKEN = 8  # twice the usual, so that the first try mostly does
_GROWTH = 4
_OVERLAP = 0.25  # of a window, at least, so that a sentence on one's edge is whole in the next
_WINDOW_SLACK = 2  # a window that begins inside a word may take more tokens than it did in the whole text
_MIN_ROOM = 8


class TextTooLongError(InferenceError):
    """A text does not fit the model, and nobody has asked to truncate it."""

    def __init__(self, size: str, limit: int, *, has_windows: bool) -> None:
        windows = 'set "long_text": "mean" (or "max") to read all of it in windows, ' * has_windows
        super().__init__(
            f"A text has {size}, and the model reads {limit}. "
            f'Shorten it, {windows}or set "truncation": true to drop the rest.'
        )


def over(characters: int, limit: int) -> str:
    """The size of a text whose tokens were not all counted."""
    return f"{characters} characters, which make over {limit} tokens"


def clip(text: str, tokens: int, tokenizer: Any, settings: Settings) -> str:
    """`text`, or a part of it with more than `tokens` tokens, which truncation turns into the same row."""
    wanted = tokens + _SPARE_TOKENS
    size = min(wanted * _CHARACTERS_PER_TOKEN, settings.max_text_length)
    while len(text) > min(size * _GROWTH, settings.max_text_length):
        part = text[-size:] if tokenizer.truncation_side == "left" else text[:size]
        if count_tokens(part, tokenizer) > wanted:
            return part
        if size == settings.max_text_length:
            raise Limit.TEXT_LENGTH.refusal(settings)
        size = min(size * _GROWTH, settings.max_text_length)
    return text


def exceeds(text: str, tokens: int, tokenizer: Any, settings: Settings) -> bool:
    """Whether a text has more than so many tokens, with those that the tokenizer adds."""
    count = count_tokens(clip(text, tokens, tokenizer, settings), tokenizer)
    return count + tokenizer.num_special_tokens_to_add() > tokens


def count_tokens(text: str, tokenizer: Any) -> int:
    require_encodable(text)
    return len(tokenizer(text, add_special_tokens=False, truncation=False, verbose=False)["input_ids"])


def first_tokens(text: str, count: int, tokenizer: Any, settings: Settings) -> str:
    """The start of a text that has so many tokens, without those that the tokenizer adds."""
    with truncating(tokenizer, "right"):
        require_encodable(part := clip(text, count, tokenizer, settings))
    encoded = tokenizer(part, add_special_tokens=False, verbose=False, return_offsets_mapping=tokenizer.is_fast)
    if len(encoded["input_ids"]) <= count:
        return text
    if not tokenizer.is_fast:
        return tokenizer.decode(encoded["input_ids"][:count])
    (_, end), (start, _) = encoded["offset_mapping"][count - 1 : count + 1]
    return text[: min(end, start)]  # the two overlap where each has a part of one character


@contextmanager
def truncating(tokenizer: Any, side: str) -> Iterator[None]:
    """Truncate on this side. A tokenizer has it as an attribute, and takes no such argument."""
    usual, tokenizer.truncation_side = tokenizer.truncation_side, side
    try:
        yield
    finally:
        tokenizer.truncation_side = usual


@dataclass(frozen=True)
class Windows:
    """Splits texts for a model that reads `limit` tokens, and spends the windows from a request's budget."""

    tokenizer: Any
    limit: int
    budget: Budget
    prompt: str = ""  # which goes before every window

    def of_row(self, texts: Sequence[str]) -> list[Sequence[str]]:
        """The rows to read for a text or a pair. Of a pair, the longer is split and the other repeated."""
        if len(texts) == 1:
            return [[window] for window in self.of_text(texts[0])]
        first, second = texts
        if len(first) > len(second):
            return [[window, second] for window in self.of_text(first, [second])]
        return [[first, window] for window in self.of_text(second, [first])]

    def of_text(self, text: str, others: Sequence[str] = ()) -> list[str]:
        """The windows of a text, each of which will be read once beside each of `others`."""
        Limit.TEXT_LENGTH.check(max(map(len, [text, *others])), self.budget.settings)
        taken = max((count_tokens(other, self.tokenizer) for other in others), default=0)
        taken += count_tokens(self.prompt, self.tokenizer) + self.tokenizer.num_special_tokens_to_add(pair=bool(others))
        room = self.limit - taken
        # Narrow windows multiply the work, and show the model little.
        if room < max(self.limit // 4, _MIN_ROOM) and count_tokens(text, self.tokenizer) > room:
            raise InferenceError(
                f"A window has {self.limit} tokens, and {taken} go to what every window repeats: the query, label or "
                'prompt, and special tokens. Shorten that, or set "truncation": true in place of "long_text".'
            )
        windows = self._split(text, room)
        self.budget.spend(Limit.INPUTS, len(windows) * max(len(others), 1))
        return windows

    def _split(self, text: str, room: int) -> list[str]:
        """Windows of one length, evenly spaced, so that no short last one weighs as much as a full one."""
        require_encodable(text)
        has_offsets = self.tokenizer.is_fast
        encoded = self.tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=has_offsets)
        if len(ids := encoded["input_ids"]) <= room:
            return [text]
        size = room - _WINDOW_SLACK
        count = 1 + math.ceil((len(ids) - size) / (size * (1 - _OVERLAP)))
        starts = np.linspace(0, len(ids) - size, count).round().astype(int)
        if not has_offsets:
            return [self.tokenizer.decode(ids[start : start + size]) for start in starts]
        spans = encoded["offset_mapping"]
        windows = (text[spans[start][0] : spans[start + size - 1][1]] for start in starts)
        return [part for window in windows for part in (self._split(window, room) if window != text else [window])]


def combined(values: Sequence[Any], how: str) -> Any:
    """Each number's mean or maximum over the windows."""
    return np.max(values, axis=0) if how == "max" else np.mean(values, axis=0)


def combined_vector(vectors: Sequence[Any], how: str) -> Any:
    """The windows' embeddings as one, which has unit length if theirs do."""
    vector = combined(vectors, how)
    are_unit = np.allclose(np.linalg.norm(vectors, axis=-1), 1, atol=0.01)
    return vector / np.linalg.norm(vector) if are_unit else vector
