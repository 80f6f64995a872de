"""Any other decoder, and any on a GPU, through transformers' own continuous batching.

Its manager has a thread, and one way of sampling for all. So we take its steps ourselves, and pick each token with
the processors that `generate` would use. This follows its inner workings; the check at start-up shows if they change.
"""

import logging
from dataclasses import dataclass
from itertools import count
from typing import Any

from sagemaker_hf_inference.core.generation import Token
from sagemaker_hf_inference.engines.adapters.lora import Lora
from sagemaker_hf_inference.engines.adapters.mixing import layers_reading_each_token, mixed_by_token
from sagemaker_hf_inference.engines.adapters.selection import using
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

_PAGE_TOKENS = 32
_STEP_TOKENS = {"cpu": 256, "accelerator": 4096}


@dataclass
class _State:
    seq: Sequence
    ids: Any  # all of them so far, as one row
    random: Any


class ContinuousGenerator(Generator):
    name = "torch"
    only_for_overlap = True
    honours = None

    def __init__(self, model: Any, resources: Resources) -> None:
        super().__init__(resources.cache_tokens - resources.cache_tokens % _PAGE_TOKENS)
        self._model = model
        self._batch_size = 2 * resources.batch_size
        # transformers finds a block by its tokens alone, so one adapter would read another's keys and values.
        self._prefix_cache = resources.prefix_cache and not resources.is_adaptable
        if resources.prefix_cache and resources.is_adaptable:
            logger.warning("Prefix caching is off for the requests that run on torch, as the model takes adapters")
        self._mixable = layers_reading_each_token(model) if resources.is_adaptable else set()
        self.precision = precision_of(model)
        self._numbers = count()
        self._states: dict[str, _State] = {}
        # The sequences that get a token in this step. Their rows of scores come before those of unfinished prompts.
        self._in_step: list[str] = []
        self._adapters: list[Lora | None] = []  # for each token that the model reads in this step
        self._manager, self._batches = self._open()

    @staticmethod
    def supports(model: Any) -> bool:
        import transformers

        # With another attention it would switch the model's, on which `generate` then fails.
        has_usable_attention = model.config._attn_implementation in ("sdpa", "flash_attention_2", "flash_attention_3")
        return has_usable_attention and hasattr(transformers, "ContinuousBatchingConfig")

    def _fits(self, seq: Sequence) -> bool:
        if seq.params.num_beams or not all(map(is_self_contained, seq.processors)):
            return False
        is_in_range = all(0 <= token < self._model.config.vocab_size for token in seq.prompt)
        return is_in_range and len(seq.prompt) + seq.params.max_new_tokens <= self.cache_tokens

    def _takes(self, adapter: Lora) -> bool:
        return all(layer in self._mixable and not change.saved for layer, change in adapter.changes.items())

    @using(None)
    def _open(self) -> tuple[Any, Any]:
        import transformers
        from transformers.generation.continuous_batching import ContinuousBatchingManager

        config = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=self.cache_tokens // _PAGE_TOKENS + 1,
            max_batch_tokens=_STEP_TOKENS["cpu" if self._model.device.type == "cpu" else "accelerator"],
            max_requests_per_batch=self._batch_size,
            allow_block_sharing=self._prefix_cache,
            use_async_batching=False,
            use_cuda_graph=False,  # a graph cannot hold our choice of tokens
            auto_switch_to_flash=False,  # it would fetch a kernel from the Hub
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        with _forked_rng(self._model):  # it seeds torch
            manager = ContinuousBatchingManager(self._model, greedy, config)
            if manager.logit_processor.tensors_required:
                raise CompileError("transformers' continuous batching has changed")
            manager.logit_processor.prepare_tensor_args = self._note_order
            manager.logit_processor.logits_processor = [lambda ids, scores: self._choose(scores)]
            manager.logit_processor.do_processing = True
            return manager, manager._get_batch_processor()

    def _start(self, seq: Sequence) -> None:
        import torch

        name = str(next(self._numbers))
        device = self._model.device
        random = torch.Generator(device).manual_seed(seed_of(seq)) if seq.params.do_sample else None
        self._states[name] = _State(seq, torch.tensor([seq.padding + seq.prompt], device=device), random)
        self._manager.add_request(seq.prompt, name, seq.params.max_new_tokens, eos_token_id=-1)

    def _step(self) -> None:
        import torch

        if self._manager is None:
            self._manager, self._batches = self._open()
        started = {state.seq for state in self._states.values()}
        for seq in self._seqs:
            if seq not in started and not (self._prefix_cache and waits_for_prefix(seq, started)):
                self._start(seq)
                started.add(seq)
        with torch.no_grad():
            if self._batches.prepare_next_batch():
                with mixed_by_token(self._adapters):
                    self._batches._generation_step(self._model)
                self._adapters = []  # which may then leave memory
                self._batches.update_batch()
        outputs = self._manager.output_router.output_queue
        while not outputs.empty():
            output = outputs.get()
            if state := self._states.get(output.request_id):  # a sequence that has finished ignores this
                state.seq.fail(RuntimeError(output.error or "transformers ended a sequence early."))

    def _note_order(self, requests_in_batch: list[Any], arg_storage: Any) -> Any:
        self._in_step = [request.state.request_id for request in requests_in_batch if request.has_new_token]
        states = ((self._states.get(one.state.request_id), one.query_length) for one in requests_in_batch)
        self._adapters = [state.seq.adapter if state else None for state, length in states for _ in range(length)]
        return arg_storage

    def _choose(self, scores: Any) -> Any:
        """Pick each row's token, and give scores that leave the manager no other choice."""
        chosen = scores.new_zeros(scores.shape)
        for row, name in enumerate(self._in_step):
            if (state := self._states.get(name)) and not state.seq.is_done:
                try:
                    token = _next_token(state, scores[row : row + 1])
                except Exception as error:
                    state.seq.fail(error)
                else:
                    state.seq.append(token)
                    chosen[row, token.id] = 1
        return chosen

    def _release(self, seq: Sequence) -> None:
        for name in [name for name, state in self._states.items() if state.seq is seq]:
            del self._states[name]
            self._manager.cancel_request(name)

    def _reset(self) -> None:
        self._states, self._manager, self._batches = {}, None, None


def _next_token(state: _State, raw: Any) -> Token:
    import torch

    if raw.isnan().any():  # attention over all sequences at once lets one's overflow reach the others
        raise RuntimeError("The model's scores are not numbers.")
    scores = raw.clone()
    for processor in state.seq.processors:
        scores = processor(state.ids, scores)
    if state.random:
        token = torch.multinomial(scores.softmax(-1), 1, generator=state.random)
    else:
        token = scores.argmax(-1, keepdim=True)
    state.ids = torch.cat([state.ids, token], -1)
    return token_from(raw[0], int(token), state.seq.logprobs)


def _forked_rng(model: Any) -> Any:
    import torch

    return torch.random.fork_rng([model.device] if model.device.type == "cuda" else [])
