"""The model's own `generate`, paused at each token so that other requests go on. It honours every option.

It takes whole calls, each alone, and the sequences of an encoder-decoder, in padded batches.
"""

import copy
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sagemaker_hf_inference.core.coroutines import READY, Coro, block_on, to_thread
from sagemaker_hf_inference.core.generation import Token
from sagemaker_hf_inference.engines.adapters.lora import Lora
from sagemaker_hf_inference.engines.adapters.selection import using
from sagemaker_hf_inference.generation.generators.base import (
    ResolvedParams,
    Resources,
    Sequence,
    precision_of,
    token_from,
)
from sagemaker_hf_inference.generation.generators.batches import Batch, BatchGenerator

# Padding changes nothing for these. It does for models that attend in blocks, or share experts among tokens.
_PADDABLE_TYPES = ("t5", "mt5", "umt5", "bart", "mbart", "marian", "pegasus", "m2m_100", "blenderbot", "whisper")
_PER_CALL_ARGUMENTS = ("inputs", "input_ids", "input_features", "attention_mask", "streamer", "stopping_criteria")


@dataclass(eq=False)
class WholeCall(Sequence):
    """A call that only `generate` itself can answer. It gets the tokens of its answer if that is one sequence."""

    params: ResolvedParams = field(default_factory=lambda: ResolvedParams(max_new_tokens=sys.maxsize))
    output: Any = None


class StepwiseGenerator(BatchGenerator):
    name = "torch"
    only_for_overlap = True
    honours = None

    def __init__(self, model: Any, resources: Resources) -> None:
        super().__init__(resources.cache_tokens, resources.batch_size)
        self._model = model
        self.precision = precision_of(model)
        self._held: dict[Sequence, int] = {}  # the tokens that a running batch has in its cache, by its first sequence

    def _fits(self, seq: Sequence) -> bool:
        # By the source too, since a decoder on its own, such as BartForCausalLM, has the whole model's type.
        can_pad = seq.source is not None and self._model.config.model_type in _PADDABLE_TYPES
        return can_pad and not seq.params.has_state and seq.params.seed is None  # rows share one random sequence

    def _takes(self, adapter: Lora) -> bool:
        return True

    def _key_of(self, seq: Sequence) -> Hashable:
        return seq if isinstance(seq, WholeCall) else super()._key_of(seq)

    def _tokens_of(self, seq: Sequence) -> int:
        return (seq.params.num_beams or 1) * (seq.source_length + seq.params.max_new_tokens)

    def _may_start(self, key: Hashable) -> bool:
        return all(batch.key != key for batch in self._running)

    def _may_go_on(self, batch: Batch) -> bool:
        """Whether there is room. The oldest batch always goes on, and so makes room."""
        held = sum(self._held.get(one.seqs[0], 0) for one in self._running)
        return batch is self._running[0] or held < self.cache_tokens

    def _run(self, seqs: list[Sequence]) -> Coro[None]:
        randomness = Randomness(seqs[0].params.seed, self._model.device)
        try:
            with closing(to_thread(partial(self._generate, seqs))) as work:
                while True:
                    with randomness.in_use():
                        if next(work, None) is None:
                            return
                    yield None
        finally:
            self._held.pop(seqs[0], None)

    def _generate(self, seqs: list[Sequence]) -> None:
        first = seqs[0]
        assert first.generate
        is_whole = isinstance(first, WholeCall)
        keywords = dict(first.kwargs) if is_whole else self._padded(seqs)
        hook = _StepHook(seqs, partial(self._held.__setitem__, first))
        has_beams = not _is_one_sequence(self._model, keywords) if is_whole else bool(first.params.num_beams)
        with using(first.adapter):
            output = first.generate(**hook.added_to(keywords, streams=not has_beams))
        if isinstance(first, WholeCall):
            first.output, first.has_ended = output, True
        elif has_beams:
            for seq, row in zip(seqs, output[:, len(first.prompt) :].tolist(), strict=True):
                seq.finish_with(row)

    def _padded(self, seqs: list[Sequence]) -> dict[str, Any]:
        """The first sequence's arguments, with the inputs of all. Each one's own call sees to its stopping criteria."""
        import torch
        from torch.nn.utils.rnn import pad_sequence

        model, given = self._model, seqs[0].kwargs
        keywords = {name: value for name, value in given.items() if name not in _PER_CALL_ARGUMENTS}
        # Whisper changes its processors for a recording's next window, while other rows may still need them.
        keywords["logits_processor"] = copy.deepcopy(given.get("logits_processor"))
        sources = [torch.from_numpy(seq.source) for seq in seqs]
        tensors = {"decoder_input_ids": torch.tensor([seq.prompt for seq in seqs])}
        if sources[0].is_floating_point():
            tensors["inputs"] = torch.stack(sources).to(model.dtype)
        else:
            tensors["inputs"] = pad_sequence(sources, batch_first=True, padding_value=model.config.pad_token_id or 0)
            tensors["attention_mask"] = pad_sequence([torch.ones_like(ids) for ids in sources], batch_first=True)
        keywords |= {name: tensor.to(model.device) for name, tensor in tensors.items()}
        return keywords | {"stop_strings": None, "max_time": None, "tokenizer": None}


class _StepHook:
    """A logits processor and a streamer in one: it pauses `generate` at each step, and hands on its tokens."""

    def __init__(self, seqs: list[Sequence], on_size: Callable[[int], None]) -> None:
        """`on_size` is told at each step how many tokens the batch has in its cache."""
        self._seqs, self._on_size = seqs, on_size
        self._scores: deque[Any] = deque()  # a stop may be checked a step late, and its token then comes late too
        self._has_prompt = self._keeps_scores = False

    def added_to(self, keywords: dict[str, Any], *, streams: bool) -> dict[str, Any]:
        from transformers import LogitsProcessorList

        self._keeps_scores = streams and any(seq.logprobs is not None for seq in self._seqs)
        processors = LogitsProcessorList([self.see_scores, *(keywords.get("logits_processor") or ())])
        return keywords | {"logits_processor": processors} | ({"streamer": self} if streams else {})

    def see_scores(self, ids: Any, scores: Any) -> Any:
        if self._keeps_scores:
            self._scores.append(scores.clone())
        source_tokens = sum(seq.source_length for seq in self._seqs) * len(ids) // len(self._seqs)  # for each beam
        self._on_size(ids.numel() + source_tokens)
        block_on(READY)
        return scores

    def put(self, ids: Any) -> None:
        if not self._has_prompt:
            self._has_prompt = True
            return
        scores = self._scores.popleft() if self._keeps_scores else None
        for row, (seq, token) in enumerate(zip(self._seqs, ids.reshape(-1).tolist(), strict=True)):
            seq.append(Token(token) if scores is None else token_from(scores[row], token, seq.logprobs))

    def end(self) -> None:
        pass


class Randomness:
    """One call's own random sequence. Left seeded, torch would let the next caller's samples follow from this one's."""

    def __init__(self, seed: int | None, device: Any) -> None:
        import torch

        self._shared = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        self._state = None
        if seed is not None:
            self._state = torch.Generator(self._shared.device).manual_seed(seed % 2**32).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self._state is None:
            yield
            return
        others = self._shared.get_state()
        self._shared.set_state(self._state)
        try:
            yield
        finally:
            self._state = self._shared.get_state()
            self._shared.set_state(others)


def option_of(model: Any, keywords: Any, name: str) -> Any:
    """An option's value, from wherever `generate` would take it."""
    configs = (keywords.get("generation_config"), model.generation_config)
    values = (keywords.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def _is_one_sequence(model: Any, keywords: Any) -> bool:
    """Whether a call writes one sequence, a token at a time."""
    inputs = [keywords.get(name) for name in ("inputs", "input_ids", "input_features", "inputs_embeds")]
    counts = [option_of(model, keywords, name) or 1 for name in ("num_beams", "num_return_sequences")]
    is_speculative = any(option_of(model, keywords, name) for name in ("prompt_lookup_num_tokens", "use_mtp"))
    return max([*counts, *(len(one) for one in inputs if one is not None)]) == 1 and not is_speculative
