"""Bound a tokenizer's call, such as a script's `tokenizer(data["inputs"], truncation=True)`."""

import functools
from collections.abc import Iterator
from typing import Any

from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.patches.guards import caller
from sagemaker_hf_inference.tasks.parameters import lookup
from sagemaker_hf_inference.tasks.text.clipping import NO_TRUNCATION, clip

# With any of these the whole text shows in the result, or truncation depends on more than the text.
_NEED_WHOLE_TEXT = ("text_pair", "text_target", "return_overflowing_tokens", "is_split_into_words")


def guard(module: Any) -> None:
    call = module.PreTrainedTokenizerBase.__call__

    @functools.wraps(call)
    def checked_call(tokenizer: Any, text: Any = None, *arguments: Any, **options: Any) -> Any:
        if current := caller.current:
            lookup.check_padding(options)
            if isinstance(text, list) and not options.get("is_split_into_words"):
                Limit.INPUTS.check(len(text), current.settings)
            if not arguments:
                text = _clipped(text, tokenizer, options, current.settings)
            Limit.TEXT_LENGTH.check(max(_lengths([text, *arguments[:1], options.get("text_pair")])), current.settings)
        return call(tokenizer, text, *arguments, **options)

    module.PreTrainedTokenizerBase.__call__ = checked_call


def _clipped(text: Any, tokenizer: Any, options: dict[str, Any], settings: Settings) -> Any:
    """A text or a list of them, less what truncation is going to drop."""
    if options.get("truncation") in (None, *NO_TRUNCATION) or any(options.get(name) for name in _NEED_WHOLE_TEXT):
        return text
    if tokenizer.truncation_side == "left" and options.get("return_offsets_mapping"):
        return text
    tokens = options.get("max_length") or tokenizer.model_max_length
    if tokens > settings.max_text_length:  # such as the 1e30 of a tokenizer with no limit, which truncates nothing
        return text
    if isinstance(text, list):
        return [clip(one, tokens, tokenizer, settings) if isinstance(one, str) else one for one in text]
    return clip(text, tokens, tokenizer, settings) if isinstance(text, str) else text


def _lengths(texts: Any) -> Iterator[int]:
    for text in texts:
        if isinstance(text, list | tuple):
            yield from _lengths(text)
        else:
            yield len(text) if isinstance(text, str) else 0
