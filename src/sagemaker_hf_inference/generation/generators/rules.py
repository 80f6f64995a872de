"""Say by name what a call's logits processors do, for engines that have their own implementations of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

_Reader = Callable[[Any, int], Any]  # from a processor and the prompt's length

# By class: the rule's name, its place in the order that engines keep, and its value.
_RULES: dict[str, tuple[str, int, _Reader]] = {
    "RepetitionPenalty": ("repetition_penalty", 0, lambda one, _: one.penalty),
    "NoRepeatNGram": ("no_repeat_ngram_size", 1, lambda one, _: one.ngram_size),
    "NoBadWords": ("bad_words", 1, lambda one, _: sorted(map(list, one.bad_word_ids))),
    "MinLength": ("min_new_tokens", 1, lambda one, length: one.min_length - length),
    "MinNewTokensLength": (
        "min_new_tokens",
        1,
        lambda one, length: one.min_new_tokens + one.prompt_length_to_skip - length,
    ),
    "ForcedBOSToken": ("forced_first", 1, lambda one, length: one.bos_token_id if length == 1 else None),
    "ForcedEOSToken": ("forced_last", 1, lambda one, length: (one.max_length - length, one.eos_token_id.tolist())),
    "SuppressTokens": ("suppress", 1, lambda one, _: one.suppress_tokens.tolist()),
    "SuppressTokensAtBegin": (
        "suppress_first",
        1,
        lambda one, length: one.begin_suppress_tokens.tolist() if one.begin_index == length else None,
    ),
    "WhisperTimeStamp": ("timestamps", 1, lambda one, _: {"latest_start": one.max_initial_timestamp_index}),
    "Temperature": ("temperature", 2, lambda one, _: one.temperature),
    "TopK": ("top_k", 3, lambda one, _: one.top_k),
    "TopP": ("top_p", 4, lambda one, _: one.top_p),
    "MinP": ("min_p", 5, lambda one, _: one.min_p),
    "LogitNormalization": ("renormalize", 6, lambda one, _: True),
}
# A processor with another value for one of these does something that no rule says.
_DEFAULTS = {"filter_value": -math.inf, "min_tokens_to_keep": 1, "prompt_ignore_length": None}


def rules_of(processors: Sequence[Any], length: int, ends: Sequence[int]) -> dict[str, Any] | None:
    """The rules for a prompt of that length, or None if a processor is unknown, unusual or out of order."""
    rules: dict[str, Any] = {}
    latest = 0
    for processor in processors:
        kind = type(processor).__name__.removesuffix("LogitsProcessor").removesuffix("LogitsWarper")
        if kind not in _RULES or not _is_stock(processor):
            return None
        name, place, read = _RULES[kind]
        try:
            value = read(processor, length)
        except AttributeError:  # in another release of transformers
            return None
        if place < latest or any(getattr(processor, key, default) != default for key, default in _DEFAULTS.items()):
            return None
        latest = place
        if name == "min_new_tokens":
            if set(processor.eos_token_id.tolist()) != set(ends):
                return None
            value = max(value, rules.pop(name, 0)) or None
        if name in rules:
            return None
        if value is not None and value != []:
            rules[name] = value
    return rules


def _is_stock(processor: Any) -> bool:
    return type(processor).__module__.startswith("transformers.")


def is_self_contained(processor: Any) -> bool:
    """Whether a processor or a stopping criterion calls neither a script nor a model, and so may run in any turn."""
    is_trusted = _is_stock(processor) or type(processor).__module__.startswith("sagemaker_hf_inference.")
    return is_trusted and not any(hasattr(processor, name) for name in ("model", "_prefix_allowed_tokens_fn"))
