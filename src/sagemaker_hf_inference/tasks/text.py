"""Batched tasks on text, and the rule for texts longer than the model reads."""

from abc import ABC
from functools import cached_property
from typing import Any

from sagemaker_hf_inference.engines.base import TOKENS, Arrays
from sagemaker_hf_inference.engines.samples import as_row, text_rows, token_limit
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.tasks.base import Call, check_count
from sagemaker_hf_inference.tasks.batched import BatchedTask, Plan
from sagemaker_hf_inference.tasks.token_ids import has_token_ids, plan_for_ids, tensors_of

_NO_TRUNCATION = (False, "do_not_truncate")
# Of the tokenizer's other options, padding never changes an answer and the rest only add to its output.
_KNOWN = ("add_special_tokens", "return_token_type_ids", "return_attention_mask", "split_special_tokens", "stride")


class TextTask(BatchedTask, ABC):
    def built_in_samples(self) -> list[Arrays]:
        return text_rows(self.model.tokenizer, self.model.model.config)

    def plan_any(self, call: Call) -> Plan:
        if has_token_ids(call.inputs):
            return plan_for_ids(call.inputs, self.engine, self.limit, self.model.model.config.vocab_size)
        return self.plan(call)

    def tensors(self) -> dict[str, dict[str, int]]:
        return tensors_of(self.engine) if self.batches else {}

    @cached_property
    def limit(self) -> int | None:
        limits = [token_limit(self.model.tokenizer, self.model.model.config), self.engine.max_tokens]
        return min(filter(None, limits), default=None)

    def tokenize(self, text: Any, pair: Any = None, /, **options: Any) -> tuple[Arrays, bool]:
        """The row for a text, and whether it was cut. `options` are the tokenizer's, from the request."""
        texts = [self.text(text)] if pair is None else [self.text(text), self.text(pair)]
        check_count(options, "max_length", lowest=2)
        strategy, asked = options.pop("truncation", None), options.pop("max_length", None)
        if strategy in _NO_TRUNCATION or (strategy is None and options.get("padding")):
            asked = None  # the tokenizer reads max_length as a limit only otherwise
        limit = min(filter(None, [asked, self.limit]), default=None)
        options = {name: value for name, value in options.items() if name in _KNOWN}

        tokenizer = self.model.tokenizer
        if limit is None or sum(map(len, texts)) < 4 * limit or strategy in _NO_TRUNCATION:
            encoding = tokenizer(*texts, truncation=False, verbose=False, **options)
            length = len(encoding[TOKENS])
            if length == 0:
                raise InferenceError("A text is empty, and this model needs at least one token.")
            if limit is None or length <= limit:
                return as_row(encoding), False
            if strategy in _NO_TRUNCATION:
                raise InferenceError(
                    f"A text has {length} tokens, and the model reads {limit}. "
                    'Shorten it, or leave out "truncation": false.'
                )
        # With room for one token more, a text that was cut shows by its length.
        cut = {"truncation": strategy or True, **options}
        try:
            encoding = tokenizer(*texts, max_length=limit + 1, **cut)
            if len(encoding[TOKENS]) <= limit:
                return as_row(encoding), False
            return as_row(tokenizer(*texts, max_length=limit, **cut)), True
        except Exception as error:  # the tokenizers library raises nothing more specific
            raise InferenceError(f"The text cannot be cut to {limit} tokens: {error}") from None
