"""Any other decoder, and any on a GPU: transformers batches the sequences, and we pick each one's tokens.

A token is picked with the processors that `generate` would use.
"""

import logging
import weakref
from dataclasses import dataclass
from itertools import count
from typing import Any

from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.engines.adapters.lora import Lora
from sagemaker_hf_inference.engines.adapters.mixing import layers_reading_each_token, mixed_by_token
from sagemaker_hf_inference.engines.adapters.selection import Selection, using
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.generation.generators.base import (
    Generator,
    Resources,
    Sequence,
    precision_of,
    seed_of,
    token_from,
    waits_for_prefix,
)
from sagemaker_hf_inference.generation.processors import is_self_contained

logger = logging.getLogger(__name__)


@dataclass
class _State:
    seq: Sequence
    random: Any
    ids: Any = None  # all of them so far, as one row, if it has logits processors


class ContinuousGenerator(Generator):
    name = "torch"
    only_for_overlap = True
    honours = None

    def __init__(self, model: Any, resources: Resources) -> None:
        """Raises CompileError if the model, or this release of transformers, cannot be batched."""
        if is_transformers_before(5, 16):  # which get sliding windows wrong, or worse
            raise CompileError("it needs transformers 5.16 or later")
        if (attention := model.config._attn_implementation) not in ("sdpa", "flash_attention_2", "flash_attention_3"):
            raise CompileError(f"it needs sdpa or flash attention, and the model has {attention}")
        from sagemaker_hf_inference.generation.generators import lockstep  # it imports torch

        super().__init__(resources.cache_tokens - resources.cache_tokens % lockstep.PAGE_TOKENS)
        self._model = model
        self._batch_size = 2 * resources.batch_size
        # transformers finds a block by its tokens alone, so one adapter would read another's keys and values.
        self._prefix_cache = resources.prefix_cache and not resources.is_adaptable
        if resources.prefix_cache and resources.is_adaptable:
            logger.warning("Prefix caching is off for the requests that run on torch, as the model takes adapters")
        if resources.is_adaptable and not lockstep.runs_own_layers():
            logger.warning("Requests with adapters take turns on `generate`. Batching them needs transformers 5.19")
        mixes_adapters = resources.is_adaptable and lockstep.runs_own_layers()
        self._mixable = layers_reading_each_token(model) if mixes_adapters else set()
        self.precision = precision_of(model)
        self._numbers = count()
        self._states: dict[str, _State] = {}
        self._open()

    def _fits(self, seq: Sequence) -> bool:
        if seq.params.num_beams or not all(map(is_self_contained, seq.processors)):
            return False
        is_in_range = all(0 <= token < self._model.config.vocab_size for token in seq.prompt)
        return is_in_range and len(seq.prompt) + seq.params.max_new_tokens <= self.cache_tokens

    def _takes(self, adapter: Lora) -> bool:
        return all(layer in self._mixable and not change.saved for layer, change in adapter.changes.items())

    @using(None)
    def _open(self) -> None:
        from sagemaker_hf_inference.generation.generators.lockstep import Lockstep

        self._batches = Lockstep(self._model, self.cache_tokens, self._batch_size, shares_prefixes=self._prefix_cache)
        self._close = weakref.finalize(self, self._batches.close)
        self._close.atexit = False

    def _step(self) -> None:
        if not self._close.alive:
            self._open()
        for name, reason in self._batches.step(self).items():
            self._states[name].seq.fail(RuntimeError(reason))  # which one that has finished ignores
        if not self._batches.is_held:
            self._close()

    def admit(self) -> None:
        import torch

        started = {state.seq for state in self._states.values()}
        for seq in self._seqs:
            if seq not in started and not (self._prefix_cache and waits_for_prefix(seq, started)):
                random = torch.Generator(self._model.device).manual_seed(seed_of(seq)) if seq.params.do_sample else None
                self._states[name := str(next(self._numbers))] = _State(seq, random)
                self._batches.add(name, seq.prompt, seq.params.max_new_tokens)
                started.add(seq)

    def adapters_for(self, shares: list[Any]) -> Selection:
        adapters = ((self._states[share.name].seq.adapter, share.tokens) for share in shares)
        return mixed_by_token([adapter for adapter, tokens in adapters for _ in range(tokens)])

    def choose(self, names: list[str], scores: Any) -> list[int]:
        """A GPU is waited for once for all rows, not once for each."""
        import torch

        states = [self._states[name] for name in names]
        best, tokens = scores.max(-1)
        for row in best.isnan().nonzero().flatten().tolist():  # one sequence's overflow reaches those beside it
            states[row].seq.fail(RuntimeError("The model's scores are not numbers."))
        for row, state in enumerate(states):
            if (state.seq.processors or state.random) and not state.seq.is_done:
                try:
                    tokens[row] = _next_token(state, scores[row : row + 1])
                except Exception as error:
                    state.seq.fail(error)
        for state, row_scores, token in zip(states, torch.unbind(scores), chosen := tokens.tolist(), strict=True):
            state.seq.append(token_from(row_scores, token, state.seq.logprobs))
        return chosen

    def _release(self, seq: Sequence) -> None:
        for name in [name for name, state in self._states.items() if state.seq is seq]:
            del self._states[name]
            self._batches.cancel(name)

    def _reset(self) -> None:
        self._states = {}
        self._close()


def _next_token(state: _State, raw: Any) -> Any:
    """It stays on the device."""
    import torch

    if state.ids is None:
        state.ids = torch.tensor([state.seq.padding + state.seq.prompt], device=raw.device)
    scores = raw.clone()
    for processor in state.seq.processors:
        scores = processor(state.ids, scores)
    if state.random:
        token = torch.multinomial(scores.softmax(-1), 1, generator=state.random)
    else:
        token = scores.argmax(-1, keepdim=True)
    state.ids = torch.cat([state.ids, token], -1)
    return token[0, 0]
