"""The prompt in which a causal reranker reads a query and a document."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from sagemaker_hf_inference.tasks.text.sentence_library import special_tokens_of

# What Qwen3's rerankers were trained on. Their tokenizers came with a template for chats, which is another.
_QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_BREAK = uuid.uuid4().hex  # put into a special token that a caller wrote, until the template's own have been found
_PROBES = "<the instruction>", "<the query>", "<the document>"
_STAND_IN = "\N{SNOWMAN}"  # for a document, with which hardly any shares its first or last token


class PairTemplate:
    def __init__(self, tokenizer: Any, options: dict[str, Any] | None) -> None:
        """With `options` it is the tokenizer's chat template, given the roles "query" and "document". Else Qwen3's."""
        self._tokenizer, self._options, self._special = tokenizer, options, special_tokens_of(tokenizer)
        probe = ""
        with suppress(Exception):  # a template for chats may refuse those roles in any way
            probe = self.text("", *_PROBES[1:])
            probe += self.text(*_PROBES)
        self.takes_instruction, self.holds_pair = _PROBES[0] in probe, all(one in probe for one in _PROBES[1:])

    def text(self, instruction: str, query: str, document: str) -> str:
        if self._options is None:
            return _QWEN3.format(instruction=instruction or _QWEN3_INSTRUCTION, query=query, document=document)
        turns = ({"system": instruction} if instruction else {}) | {"query": query, "document": document}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **self._options)

    def ids(self, instruction: str, query: str, document: str) -> list[int]:
        """The prompt's tokens. A special token in the three texts is read as plain text, and so ends no turn."""
        text = self.text(*map(self._escaped, (instruction, query, document)))
        if _BREAK not in text:
            return self._encode(text)
        ids: list[int] = []
        for place, part in enumerate(self._special.split(text)):
            ids += self._encode(part) if place % 2 else self._encode_plain(part.replace(_BREAK, ""))
        return ids

    def document_in(self, ids: list[int], instruction: str, query: str) -> range:
        """Where the document lies among a prompt's tokens."""
        frame = self.ids(instruction, query, _STAND_IN)
        start = _count_same(ids, frame)
        return range(start, len(ids) - _count_same(ids[start:][::-1], frame[start:][::-1]))

    def _escaped(self, text: str) -> str:
        return self._special.sub(lambda token: _BREAK.join(token[0]), text)

    def _encode(self, text: str, **options: Any) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, truncation=False, verbose=False, **options)["input_ids"]

    def _encode_plain(self, text: str) -> list[int]:
        """Some vocabularies have the special tokens as ordinary words too, so any that is left is dropped."""
        ids, added = self._encode(text, split_special_tokens=True), self._tokenizer.added_tokens_decoder
        return [one for one in ids if not (one in added and added[one].special)]


def _count_same(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, one, other)))
