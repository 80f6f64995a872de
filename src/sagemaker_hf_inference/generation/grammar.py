"""Holds an answer to a grammar: a JSON schema, a regex or a choice of texts."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import Grammar

# With free white space, a small model writes it until the length is used up.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": False}


class Grammars:
    """Makes the constraints for one model. Reading its vocabulary takes up to a second, so that waits for the first."""

    def __init__(self, tokenizer: Any, config: Any, eos_ids: Sequence[int]) -> None:
        try:
            from llguidance import hf
        except ImportError:
            raise InferenceError("A grammar needs llguidance, which comes with the extra `torch`.", 501) from None
        try:
            size = max(config.vocab_size, len(tokenizer))
            self._vocabulary = hf.from_tokenizer(tokenizer, size, list(eos_ids) or None)
        except (ValueError, TypeError):
            raise InferenceError("This model's tokenizer cannot be held to a grammar or a JSON schema.") from None

    def constraint(self, grammar: Grammar) -> "Constraint":
        from llguidance import LLMatcher

        value: Any = grammar.value
        try:
            if grammar.type == "regex":
                source = LLMatcher.grammar_from_regex(value)
            elif grammar.type == "choice":
                source = LLMatcher.grammar_from_lark("start: " + " | ".join(map(json.dumps, value)))
            else:
                source = LLMatcher.grammar_from_json_schema(value, None, _JSON_STYLE)
        except (ValueError, TypeError, RecursionError) as error:
            raise _refusal(str(error)) from None
        if (matcher := LLMatcher(self._vocabulary, source, log_level=0)).is_error():
            raise _refusal(matcher.get_error())
        return Constraint(grammar, matcher)


class Constraint:
    """Masks the tokens that would break a grammar, for one sequence."""

    def __init__(self, grammar: Grammar, matcher: Any) -> None:
        self.grammar, self._matcher = grammar, matcher
        self._has_begun = False

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        import torch

        if self._has_begun:
            self._matcher.consume_token(int(input_ids[0, -1]))
        self._has_begun = True
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        if self._matcher.is_error():  # whose text would quote the answer so far
            raise _refusal("it grew too costly while the answer was written")
        scores = scores.masked_fill(torch.from_numpy(bits[: scores.shape[1]] == 0).to(scores.device), -torch.inf)
        if scores.max() == -torch.inf:
            raise _refusal('other parameters, such as "min_new_tokens", forbid every token that it allows')
        return scores


def _refusal(reason: str) -> InferenceError:
    reason = reason.strip().partition("\n")[0][:200].rstrip(".")
    return InferenceError(f"The JSON schema or grammar cannot be enforced: {reason}. Change or simplify it.")
