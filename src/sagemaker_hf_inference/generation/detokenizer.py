"""The text that an answer's tokens add to its prompt, and whether that holds a stop text."""

import copy
import re
from collections.abc import Collection, Iterator
from itertools import groupby, islice
from typing import Any

from sagemaker_hf_inference.core.generation import GenerationRequest
from sagemaker_hf_inference.generation.chat_format import ChatFormat
from sagemaker_hf_inference.generation.parsing import find_stop, stop_texts, uses_response_template

_CONTEXT_TOKENS = 8  # tokenizers drop a leading space unless they see what came before
_MAX_BLANK_TOKENS = 64
_BROKEN = "\ufffd"
_MAX_UNFINISHED_BYTES = 3
_GOES_ON = "@@"  # ends the first part of a word for CTRL and its kin, until the next part follows
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class Detokenizer:
    """A character may take several tokens, and is held back until it is whole. A token's cost does not grow.

    tokenizers' DecodeStream would leave out the tokenizers that are written in Python, such as Marian's.
    """

    def __init__(self, request: GenerationRequest, chat: ChatFormat, prompt: list[int]) -> None:
        self._chat, self.hidden = chat, _hidden_ids(request, chat)
        # A new turn is a text of its own, without the space that SentencePiece puts first.
        is_own_text = request.is_turn and request.begun_answer is None and not request.sampling.grammar
        self._ids = [] if is_own_text else self.last_written(prompt, _CONTEXT_TOKENS)
        before = self._decode(self._ids)
        self._done = len(before)  # how much of the text of those tokens is not new
        # WordPiece drops a space that ends the prompt, and would write it again before the next word.
        is_after_space = isinstance(request.prompt, str) and request.prompt[-1:].isspace()
        self._drops_space = bool(before) and is_after_space and not before[-1].isspace()

    def add(self, ids: list[int], *, is_last: bool = False) -> str:
        self._ids = self._ids + [one for one in ids if one not in self.hidden]
        text = self._decode(self._ids)
        end = len(text) - (0 if is_last else self._unfinished(text))
        new, self._done = text[self._done : end], max(self._done, end)
        if len(self._ids) > 2 * _CONTEXT_TOKENS:
            tail = self._decode(kept := self._ids[-_CONTEXT_TOKENS:])
            if tail or len(self._ids) > _MAX_BLANK_TOKENS:
                self._ids, self._done = kept, max(len(tail) - max(len(text) - self._done, 0), 0)
        if new and self._drops_space:
            new, self._drops_space = new.removeprefix(" "), False
        return new

    def peek(self, token: int) -> str:
        return copy.copy(self).add([token], is_last=True)

    def last_written(self, ids: list[int], count: int) -> list[int]:
        return list(islice((one for one in reversed(ids) if one not in self.hidden), count))[::-1]

    def _unfinished(self, text: str) -> int:
        """How many of the last characters a later token may replace."""
        if text.endswith(_GOES_ON) and not getattr(self._chat.tokenizer, "is_fast", True):
            return len(_GOES_ON)
        return min(len(text) - len(text.rstrip(_BROKEN)), _MAX_UNFINISHED_BYTES)

    def _decode(self, ids: list[int]) -> str:
        text = self._chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if _BROKEN in text and self._chat.byte_tokens:
            return self._chat.tokenizer.decode(list(self._mended(ids)), clean_up_tokenization_spaces=False)
        return text

    def _mended(self, ids: list[int]) -> Iterator[int]:
        """With U+FFFD spelt out for each stray byte, which would turn the whole characters in its run into that too."""
        byte_of = self._chat.byte_tokens
        id_of = {byte: id_ for id_, byte in byte_of.items()}
        for is_bytes, run in groupby(ids, byte_of.__contains__):
            if is_bytes:
                text = bytes(byte_of[one] for one in run).decode(errors="surrogateescape")
                yield from (id_of[byte] for byte in _UNDECODED_BYTE.sub(_BROKEN, text).encode() if byte in id_of)
            else:
                yield from run


def _hidden_ids(request: GenerationRequest, chat: ChatFormat) -> Collection[int]:
    """The tokens to leave out of the text."""
    if uses_response_template(request, chat) or request.pipeline_options.get("skip_special_tokens") is False:
        return ()
    return chat.hidden_ids(with_calls=bool(request.tools)) if request.is_turn else chat.special_tokens


class StopCriterion:
    """Has `generate` end each sequence whose new text holds a stop text. That may also name a special token.

    transformers' own criterion also matches in the prompt, and first builds a table over the whole vocabulary.
    """

    def __init__(self, request: GenerationRequest, chat: ChatFormat, prompt: list[int], start: int = 0) -> None:
        """`start` is the place of the first new token in a row."""
        self.stops = stop_texts(request, chat)
        self._start, self._skipped, self._special = start, request.stop_after, chat.special_tokens
        self._after_prompt = Detokenizer(request, chat, prompt if self.stops else [])
        # A token has a byte at least, and some tokenizers write a space only once a word follows.
        self._reach = max((len(stop.encode()) for stop in self.stops), default=0) + _CONTEXT_TOKENS

    def __call__(self, input_ids: Any, scores: Any, **keywords: Any) -> Any:
        return input_ids.new_tensor(list(map(self.is_met, input_ids[:, self._start :].tolist()))).bool()

    def is_met(self, ids: list[int]) -> bool:
        """Whether a stop text ends with the last of an answer's tokens, or shortly before."""
        if not self.stops or len(ids) <= self._skipped:
            return False
        detokenizer = copy.copy(self._after_prompt)
        counted = detokenizer.last_written(ids[self._skipped :], self._reach)
        if before := detokenizer.last_written(ids, len(counted) + _CONTEXT_TOKENS)[: -len(counted) or None]:
            detokenizer.add(before)
        text = detokenizer.add(counted) + (self._special[ids[-1]] if ids[-1] in detokenizer.hidden else "")
        return find_stop(text, self.stops) is not None
