"""Holds an answer to a JSON schema, a regex or a choice of texts. llguidance says which tokens may follow."""

import functools
import json
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.core.coroutines import Coro, Future
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import Grammar, Thinking
from sagemaker_hf_inference.generation import compiling
from sagemaker_hf_inference.generation.preamble import Preamble
from sagemaker_hf_inference.generation.schemas.rewrite import enforceable

Mask = NDArray[np.bool_]  # for each token of the vocabulary

# With free white space, a small model writes it until the length is used up.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PREAMBLE_MASKS = 64  # more than one model's marks need
_PATIENCE_SECONDS = 0.25  # for a grammar to compile, so that a refusal comes before a stream begins. Then others go on
_POLL_SECONDS = 0.002


class Grammars:
    """Makes the constraints for one model. Reading its vocabulary takes up to a second, so that waits for the first."""

    def __init__(self, tokenizer: Any, config: Any, eos_ids: Sequence[int]) -> None:
        try:
            from llguidance import hf
        except ImportError:
            raise InferenceError("A grammar needs llguidance, which comes with the extra `torch`.", 501) from None
        try:
            size = max(config.vocab_size, len(tokenizer))
            # It takes an end token for no text, so it is not told of a model's own that is a word.
            own = [token for token in eos_ids if token in tokenizer.all_special_ids]
            self._vocabulary = hf.from_tokenizer(tokenizer, size, own or None)
        except (ValueError, TypeError):
            raise InferenceError("This model's tokenizer cannot be held to a grammar or a JSON schema.") from None
        self._eos_ids = list(eos_ids) or self._vocabulary.eos_tokens
        self.pieces: list[bytes] = [self._vocabulary.decode_bytes([token]) for token in range(size)]
        self.is_text = ~np.fromiter(map(self._vocabulary.is_special_token, range(size)), bool)
        self.is_text[[*tokenizer.all_special_ids, *self._vocabulary.eos_tokens]] = False
        self.fitting = functools.lru_cache(_PREAMBLE_MASKS)(self._fitting)
        compiling.prepare()

    def constraint(
        self, grammar: Grammar, thinking: Thinking | None = None, *, eos_ids: Sequence[int] = ()
    ) -> "Constraint":
        """`eos_ids` are the call's end tokens. Without any, the model's own follow a text that is complete."""
        from llguidance import LLMatcher

        value: Any = grammar.value
        try:
            if grammar.type == "regex":
                source = LLMatcher.grammar_from_regex(value)
            elif grammar.type == "choice":
                source = LLMatcher.grammar_from_lark("start: TEXT\nTEXT: " + " | ".join(map(json.dumps, value)))
            else:
                source = LLMatcher.grammar_from_json_schema(enforceable(value), None, _JSON_STYLE)
        except ValueError as error:
            raise _refusal(str(error)) from None
        except RecursionError:
            raise _refusal("it is nested too deeply, or is defined by itself") from None
        except (TypeError, AttributeError):
            raise _refusal("a keyword has a value of the wrong type") from None
        matcher = compiling.compiled(self._vocabulary, source)
        if futures.wait([matcher], _PATIENCE_SECONDS).done:
            _result_of(matcher)
        ends = [token for token in eos_ids if 0 <= token < len(self.pieces)] or self._eos_ids
        return Constraint(grammar, self, matcher, Preamble.of(thinking) if thinking else None, ends)

    def _fitting(self, preamble: Preamble) -> Mask:
        return np.fromiter(map(preamble.admits, self.pieces), bool)


class Constraint:
    """Says which tokens keep one sequence to a grammar. It is also a logits processor."""

    def __init__(
        self,
        grammar: Grammar,
        grammars: Grammars,
        compiled: futures.Future[Any],
        preamble: Preamble | None,
        eos_ids: list[int],
    ) -> None:
        self.grammar, self._grammars, self._compiled, self._eos_ids = grammar, grammars, compiled, eos_ids
        # An answer's first tokens may suit both the grammar and the opening mark, and then both follow them.
        self._preamble = preamble
        self._matcher: Any = None
        self._allowed = np.zeros_like(grammars.is_text)  # by the matcher alone, at the last step
        self._has_begun = self._has_ended = False

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        import torch

        forbidden = ~self.next_mask(int(input_ids[0, -1]))[: scores.shape[1]]
        scores = scores.masked_fill(torch.from_numpy(forbidden).to(scores.device), -torch.inf)
        if scores.max() == -torch.inf:
            raise dead_end()
        return scores

    def until_compiled(self) -> Coro[None]:
        """Wait here while other requests run, as the first step would otherwise block."""

        def wait() -> None:
            futures.wait([self._compiled], _POLL_SECONDS)

        try:
            while not self._compiled.done():
                yield Future(self._compiled.done, (wait,))
        finally:
            self._compiled.cancel()
        _result_of(self._compiled)

    def next_mask(self, last_token: int) -> Mask:
        """The tokens that may follow. Call it once for each step, the first time with the prompt's last token."""
        if self._has_begun and not self._has_ended:
            self._consume(last_token)
        elif not (self._has_begun or (self._preamble and self._preamble.part == "reasoning")):
            self._matcher = _result_of(self._compiled).deep_copy()
        self._has_begun = True
        is_open = self._matcher is not None and not self._has_ended
        self._allowed = self._by_grammar() if is_open else np.zeros_like(self._grammars.is_text)
        mask = self._allowed | self._grammars.fitting(self._preamble) if self._preamble else self._allowed
        mask[self._eos_ids] = self._has_ended or (is_open and self._matcher.is_accepting())
        return mask

    def _consume(self, token: int) -> None:
        if token in self._eos_ids:  # and the call goes on, as it has no end tokens
            self._has_ended, self._preamble = True, None
            return
        preamble = self._preamble = self._preamble and self._preamble.after(self._grammars.pieces[token])
        if preamble and preamble.part == "gap":
            self._matcher = _result_of(self._compiled)
        elif preamble and (preamble.part == "reasoning" or not self._allowed[token]):
            self._matcher = None
        else:
            self._matcher.consume_token(token)

    def _by_grammar(self) -> Mask:
        matcher, is_text = self._matcher, self._grammars.is_text
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():  # whose text would quote the answer so far
            raise _refusal("it grew too costly while the answer was written")
        mask: Mask = np.unpackbits(bits, count=len(is_text), bitorder="little").view(bool) & is_text
        mask[self._eos_ids] = False
        # For a text that must follow, it offers only the tokenizer's own token, even one that spells no text.
        if not mask.any() and (text := matcher.compute_ff_bytes()):
            mask = np.fromiter((bool(piece) and text.startswith(piece) for piece in self._grammars.pieces), bool)
            mask &= is_text
        return mask


def _result_of(compiled: futures.Future[Any]) -> Any:
    try:
        return compiled.result()
    except ValueError as error:
        raise _refusal(str(error)) from None


def dead_end() -> InferenceError:
    return _refusal('other parameters, such as "min_new_tokens", forbid every token that it allows')


def _refusal(reason: str) -> InferenceError:
    first, *others = reason.strip().splitlines() or [""]
    cause = next((line.removeprefix("error:") for line in others if line.startswith("error:")), "")  # of a regex
    reason = (first + cause)[:200].rstrip(".")
    advice = "" if ". " in reason else " Change or simplify it."
    return InferenceError(f"The JSON schema or grammar cannot be enforced: {reason}.{advice}")
