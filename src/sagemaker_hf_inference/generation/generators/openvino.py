"""Decoders of the Llama family on a CPU, through OpenVINO GenAI's continuous batching.

It gives wrong tokens in two cases, and we avoid both. When its cache runs out it takes blocks back from running
sequences: so a sequence is given to it in segments, each only once there is room, and we pause any that outgrow
theirs. And with the prefix cache, a request that is cancelled while its prompt is read leaves a half-written block
there: so that segment is let finish.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.generation import set_fields
from sagemaker_hf_inference.generation.generators.base import (
    ConvertedGenerator,
    Resources,
    Sequence,
    seed_of,
    waits_for_prefix,
)
from sagemaker_hf_inference.generation.generators.openvino_masks import StepMasks

_ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with a text's length
# Its presence and frequency penalties depend on a logit's sign, unlike OpenAI's, so they are not among these.
_SAME_IN_BOTH = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # in name and meaning
_BLOCK_TOKENS = 32  # on a CPU
# With the prefix cache, a segment reads so much of a long prompt, or writes so many tokens. The next finds those there.
_READ_TOKENS, _WRITE_TOKENS = 1024, 128
_SEEDED_TOKENS = 512  # the least that a seeded segment may write without that cache, as the next reads it all again
_MAX_SEGMENTS = 128  # which leaves half of a step for prompts
_STEP_TOKENS = 256  # a long prompt is read in parts, so that other requests' tokens keep coming
_SEED_STRIDE = 2_654_435_761  # keeps a later segment's seed far from those of a call's other choices
_INT8_GROUP = 32  # activations that share a scale


@dataclass
class _Segment:
    """A sequence or a part of one, which is one request to OpenVINO GenAI."""

    handle: Any
    length: int  # of its prompt
    new_tokens: int
    may_pause: bool = False  # else room is kept for all its new tokens
    new_so_far: int = 0

    def read(self) -> Iterator[tuple[int, float]]:
        """Its tokens since the last call, with their log probabilities."""
        while self.handle.can_read():
            for output in self.handle.read().values():
                yield from zip(output.generated_ids, output.generated_log_probs, strict=True)

    @property
    def blocks_to_come(self) -> int:
        """The cache blocks to keep free for its new tokens, and for its prompt until that has been read."""
        coming = self.new_tokens - self.new_so_far
        coming = min(coming, _WRITE_TOKENS) if self.may_pause else coming
        return _blocks_for(coming if self.new_so_far else self.length + coming)

    @property
    def blocks_promised(self) -> int:
        return _blocks_for(self.length + (self.new_so_far if self.may_pause else self.new_tokens))


class OpenVinoGenerator(ConvertedGenerator):
    name = "openvino"
    honours = frozenset({*_SAME_IN_BOTH, "min_new_tokens", "logprobs", "grammar"})

    def __init__(self, folder: Path, model: Any, precision: str, resources: Resources) -> None:
        super().__init__(folder, model, precision, resources)
        self._folder, self._threads, self._prefix_cache = folder, resources.threads, resources.prefix_cache
        self.cache_tokens -= self.cache_tokens % _BLOCK_TOKENS
        self._blocks = _blocks_for(self.cache_tokens)
        self._vocabulary = model.config.vocab_size
        self._window = getattr(model.config, "sliding_window", None) or self.cache_tokens
        self._numbers = count()
        self._segments: dict[Sequence, _Segment] = {}
        self._read: dict[Sequence, int] = {}  # how many tokens of each prompt have been given to it
        self._masks = StepMasks()
        self._pipeline = self._open()

    @staticmethod
    def version() -> str:
        return metadata.version("openvino-genai")

    @staticmethod
    def supports(model: Any) -> bool:
        if type(model).__name__ not in _ARCHITECTURES:
            return False
        return model.config.hidden_act == "silu" and model.model.rotary_emb.rope_type in _FIXED_ROPE_TYPES

    @staticmethod
    def convert(model: Any, tokenizer: Any, precision: str, folder: Path) -> None:
        from sagemaker_hf_inference.generation.generators.openvino_graph import write_decoder

        write_decoder(model, folder, precision)

    def _fits(self, seq: Sequence) -> bool:
        params = seq.params
        if seq.padding and params.repetition_penalty:  # which `generate` may also lay on the padding
            return False
        if params.top_p == 0 or params.min_p == 1:  # which it refuses
            return False
        # It reads and writes at these places without looking.
        is_in_range = all(0 <= token < self._vocabulary for token in (*seq.prompt, *params.eos_token_id))
        return is_in_range and len(seq.prompt) + params.max_new_tokens <= min(self.cache_tokens, self._window)

    def _open(self) -> Any:
        import openvino_genai

        from sagemaker_hf_inference.generation.generators.openvino_bias import EXTENSION, with_bias

        scheduler = openvino_genai.SchedulerConfig()
        scheduler.num_kv_blocks = self._blocks
        scheduler.max_num_batched_tokens = _STEP_TOKENS
        scheduler.enable_prefix_caching = self._prefix_cache
        properties = {
            "INFERENCE_NUM_THREADS": self._threads,
            "ENABLE_CPU_PINNING": False,  # every worker would pick the same cores
            # Left alone, it picks bf16 where it can, and rounds the cache and the activations to 8 bits.
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _INT8_GROUP if self.precision == "int8" else 0,
            "extensions": [EXTENSION],
        }
        with with_bias(self._folder, self._masks) as folder:
            return openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def _step(self) -> None:
        import openvino_genai

        self._pipeline = self._pipeline or self._open()
        self._admit()
        if not self._prefix_cache:
            self._pause_latest()
        segments = list(self._segments.items())
        self._masks.begin([seq if segment.length >= len(seq.prompt) else None for seq, segment in segments])
        self._pipeline.step()
        picked = [list(segment.read()) for _, segment in segments]
        self._masks.check(list(map(len, picked)))
        for (seq, segment), tokens in zip(segments, picked, strict=True):
            segment.new_so_far += len(tokens)
            for token, logprob in tokens if segment.length >= len(seq.prompt) else ():
                self._masks.append(seq, token, logprob)
            if (status := segment.handle.get_status()) != openvino_genai.GenerationStatus.RUNNING:
                del self._segments[seq]
                if status != openvino_genai.GenerationStatus.FINISHED or not segment.new_so_far:
                    seq.fail(RuntimeError(f"OpenVINO GenAI gave up a sequence as {status.name}"))
            elif seq.is_done:
                self._release(seq)
        self._masks.begin([])

    def _admit(self) -> None:
        """Start the next segments, oldest first, for as long as the cache has room for them."""
        if not (waiting := [seq for seq in self._seqs if seq not in self._segments]):
            return
        is_busy = self._pipeline.has_non_finished_requests()
        taken = math.ceil(self._pipeline.get_metrics().cache_usage / 100 * self._blocks) if is_busy else 0
        taken += sum(segment.blocks_to_come for segment in self._segments.values())
        for seq in waiting:
            if not (self._prefix_cache and waits_for_prefix(seq, self._segments)):
                segment = self._next_segment(seq)
                taken += segment.blocks_to_come
                if taken > self._blocks or len(self._segments) >= _MAX_SEGMENTS:
                    return
                self._start(seq, segment)

    def _pause_latest(self) -> None:
        """End the latest segments a block before the cache would run out. `_admit` starts their next ones."""
        excess = sum(segment.blocks_promised for segment in self._segments.values()) - self._blocks
        for seq in reversed(self._seqs):
            if excess > 0 and (segment := self._segments.get(seq)) and segment.may_pause:
                self._segments.pop(seq).handle.cancel()
                excess -= segment.blocks_promised

    def _next_segment(self, seq: Sequence) -> _Segment:
        length, left = len(seq.prompt) + len(seq.tokens), seq.params.max_new_tokens - len(seq.tokens)
        if self._prefix_cache:
            if not seq.tokens and (part := self._read.get(seq, 0) + _READ_TOKENS) < length:
                return _Segment(None, part, 1)
            return _Segment(None, length, min(left, _WRITE_TOKENS))
        if seq.params.seed is not None:  # each segment is seeded anew, so load must not move its end
            return _Segment(None, length, min(left, max(length, _SEEDED_TOKENS)))
        return _Segment(None, length, left, may_pause=True)

    def _start(self, seq: Sequence, segment: _Segment) -> None:
        import openvino

        try:
            prompt = openvino.Tensor(np.array([(seq.prompt + seq.token_ids)[: segment.length]], np.int64))
            config = _config_for(seq, segment.new_tokens)
            segment.handle = self._pipeline.add_request(next(self._numbers), prompt, config)
        except (RuntimeError, TypeError) as error:  # a value that it refuses
            seq.fail(error)
        else:
            self._segments[seq], self._read[seq] = segment, segment.length

    def _release(self, seq: Sequence) -> None:
        self._read.pop(seq, None)
        if (segment := self._segments.get(seq)) and (segment.new_so_far or not self._prefix_cache):
            self._segments.pop(seq).handle.cancel()
            if not self._segments and self._pipeline.has_non_finished_requests():
                self._pipeline.step()  # which frees the blocks, and computes nothing

    def _reset(self) -> None:
        self._segments, self._read, self._pipeline = {}, {}, None


def _blocks_for(tokens: int) -> int:
    return math.ceil(tokens / _BLOCK_TOKENS) + 1  # a spare, as it copies a shared block before it writes to that


def _config_for(seq: Sequence, new_tokens: int) -> Any:
    import openvino_genai

    params, eos_ids, so_far = seq.params, seq.params.eos_token_id, len(seq.tokens)
    return openvino_genai.GenerationConfig(
        max_new_tokens=new_tokens,
        min_new_tokens=max(min((params.min_new_tokens or 0) - so_far, new_tokens), 0),
        eos_token_id=next(iter(eos_ids), 0),
        stop_token_ids=set(eos_ids),
        ignore_eos=not eos_ids,
        rng_seed=(seed_of(seq) + _SEED_STRIDE * so_far) % 2**32 if params.do_sample else 0,
        logprobs=int(seq.logprobs is not None),
        **{name: value for name, value in set_fields(params).items() if name in _SAME_IN_BOTH},
    )
