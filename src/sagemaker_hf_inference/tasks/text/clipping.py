"""Shorten a long text before it is tokenized, which takes 200 bytes of memory for each character."""

from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import require_encodable

_SPARE_TOKENS = 128  # the word at the cut may be tokenized otherwise than in the whole text
_CHARACTERS_PER_TOKEN = 8  # twice the usual, so that the first try mostly does
_GROWTH = 4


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
