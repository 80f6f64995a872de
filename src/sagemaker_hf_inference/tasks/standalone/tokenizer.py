"""A stand-in for transformers' fast tokenizer, with the calls that the tasks make of one."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

_NO_LIMIT = 1e20  # a `model_max_length` above this stands for none
_FIELDS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
    "offset_mapping": "offsets",
}
# In this order, spaces are taken out: before punctuation, around a lone apostrophe, and before a contraction.
_LOOSE_SPACES = re.compile(r" ([.?!,])"), re.compile(r" (') "), re.compile(r" (n't|'m|'s|'ve|'re)")


class TokenizerFacts(msgspec.Struct):
    """What transformers keeps beside the `tokenizers` object, under its names for them."""

    model_input_names: list[str]
    model_max_length: int
    padding_side: str
    truncation_side: str
    split_special_tokens: bool
    all_special_ids: list[int]
    pad_token_type_id: int
    pad_token: str | None
    mask_token: str | None
    pad_token_id: int | None
    mask_token_id: int | None
    unk_token_id: int | None
    cls_token_id: int | None
    chat_template: str | dict[str, str] | None
    cleans_up_spaces: bool  # when it decodes

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenizerFacts":
        # Each release has its own rule for when it cleans up, so that is tried.
        ids = tokenizer("it ' s one , two .", add_special_tokens=False)["input_ids"]
        cleans_up = tokenizer.decode(ids) != tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        named = {name: getattr(tokenizer, name) for name in cls.__struct_fields__ if name != "cleans_up_spaces"}
        named["model_max_length"] = int(tokenizer.model_max_length)  # which may have been saved as 1e30
        return cls(**named, cleans_up_spaces=cleans_up)


class Encoded(dict[str, Any]):
    encodings: list[Any]  # the `tokenizers` object for each window


class StandaloneTokenizer:
    is_fast = True

    def __init__(self, definition: str, facts: TokenizerFacts, settings: Settings) -> None:
        """`definition` is the JSON of the object that transformers had built, which tokenizer.json need not be."""
        from tokenizers import Tokenizer

        self.backend_tokenizer, self._facts, self._settings = Tokenizer.from_str(definition), facts, settings
        self.model_max_length, self.truncation_side = facts.model_max_length, facts.truncation_side  # tasks set these

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_facts"), name)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __call__(
        self,
        text: str | list[str],
        pair: str | None = None,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool | None = None,
        is_split_into_words: bool = False,
        truncation: bool | str = False,
        max_length: int | None = None,
        stride: int = 0,
        padding: bool = False,
        return_overflowing_tokens: bool = False,
        return_token_type_ids: bool | None = None,
        return_attention_mask: bool | None = None,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        verbose: bool = False,
    ) -> Encoded:
        """One text, pair or list of words. With `return_overflowing_tokens`, each field has a list for each window."""
        texts = [*(text if is_split_into_words else [text]), pair or ""]
        Limit.TEXT_LENGTH.check(max(map(len, texts)), self._settings)  # as the guard on transformers' tokenizers does
        backend = self.backend_tokenizer
        self._set_lengths(truncation, max_length or self.model_max_length, stride, pads=padding)
        splits = self.split_special_tokens if split_special_tokens is None else split_special_tokens
        backend.encode_special_tokens = splits
        first = backend.encode(text, pair or None, is_split_into_words, add_special_tokens)
        windows = [first, *first.overflowing] if return_overflowing_tokens else [first]
        asked = [True, return_token_type_ids, return_attention_mask, return_special_tokens_mask, return_offsets_mapping]
        encoded = Encoded()
        for (name, field), is_asked in zip(_FIELDS.items(), asked, strict=True):
            if name in self.model_input_names if is_asked is None else is_asked:
                values = [getattr(window, field) for window in windows]
                encoded[name] = values if return_overflowing_tokens else values[0]
        encoded.encodings = windows
        return encoded

    def _set_lengths(self, truncation: bool | str, max_length: int, stride: int, *, pads: bool) -> None:
        backend = self.backend_tokenizer
        if truncation in (False, "do_not_truncate") or max_length > _NO_LIMIT:
            backend.no_truncation()
        else:
            strategy = "longest_first" if truncation is True else truncation
            backend.enable_truncation(max_length, stride=stride, strategy=strategy, direction=self.truncation_side)
        if pads:
            token = {"pad_id": self.pad_token_id, "pad_token": self.pad_token, "pad_type_id": self.pad_token_type_id}
            backend.enable_padding(direction=self.padding_side, **token)
        else:
            backend.no_padding()

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        return self.backend_tokenizer.num_special_tokens_to_add(pair)

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return list(map(self.backend_tokenizer.id_to_token, ids))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        decoder = self.backend_tokenizer.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        for pattern in _LOOSE_SPACES if self.cleans_up_spaces else ():
            text = pattern.sub(r"\1", text)
        return text
