"""Decoders of the Llama family on a CPU, through OpenVINO GenAI's continuous batching.

It gives wrong tokens in two cases, and we avoid both. When its cache runs out it takes blocks back from running
sequences: so a sequence is given to it in segments, each only once there is room, and we pause any that outgrow
theirs. And with the prefix cache, a request that is cancelled while its prompt is read leaves a half-written block
there: so that segment is let finish.
"""

import math
from dataclasses import dataclass
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from sagemaker_hf_inference.generation.generators.base import (
    ConvertedGenerator,
    Failed,
    Job,
    NewToken,
    Resources,
    seed_of,
    waits_for_prefix,
)

_ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with a text's length
# Its presence and frequency penalties depend on a logit's sign, unlike OpenAI's, so they are not among these.
_RULES = ("repetition_penalty", "min_new_tokens", "temperature", "top_k", "top_p", "min_p")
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
    """A job or a part of one, which is one request to OpenVINO GenAI."""

    handle: Any
    length: int  # of its prompt
    new_tokens: int
    may_pause: bool = False  # else room is kept for all its new tokens
    written: int = 0

    @property
    def blocks_to_come(self) -> int:
        """The cache blocks to keep free for its new tokens, and for its prompt until that has been read."""
        coming = self.new_tokens - self.written
        coming = min(coming, _WRITE_TOKENS) if self.may_pause else coming
        return _blocks_for(coming if self.written else self.length + coming)

    @property
    def blocks_promised(self) -> int:
        return _blocks_for(self.length + (self.written if self.may_pause else self.new_tokens))


class OpenVinoGenerator(ConvertedGenerator):
    name = "openvino"

    def __init__(self, folder: Path, model: Any, precision: str, resources: Resources) -> None:
        super().__init__(folder, model, precision, resources)
        self._folder, self._threads, self._prefix_cache = folder, resources.threads, resources.prefix_cache
        self.cache_tokens -= self.cache_tokens % _BLOCK_TOKENS
        self._blocks = _blocks_for(self.cache_tokens)
        self._vocabulary = model.config.vocab_size
        self._window = getattr(model.config, "sliding_window", None) or self.cache_tokens
        self._numbers = count()
        self._segments: dict[Job, _Segment] = {}
        self._read: dict[Job, int] = {}  # how many tokens of each prompt have been given to it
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

    def accepts(self, job: Job) -> bool:
        options = job.options
        if not options or options.beams > 1 or job.logprobs or not options.needs_only(*_RULES):
            return False
        assert options.rules is not None
        if job.padding and "repetition_penalty" in options.rules:  # which `generate` also lays on the padding
            return False
        if options.rules.get("top_p") == 0 or options.rules.get("min_p") == 1:  # which it refuses
            return False
        # It reads and writes at these places without looking.
        is_in_range = all(0 <= token < self._vocabulary for token in (*job.prompt, *options.ends))
        return is_in_range and len(job.prompt) + options.max_new_tokens <= min(self.cache_tokens, self._window)

    def _open(self) -> Any:
        import openvino_genai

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
        }
        return openvino_genai.ContinuousBatchingPipeline(str(self._folder), scheduler, "CPU", properties)

    def _step(self) -> None:
        import openvino_genai

        self._pipeline = self._pipeline or self._open()
        self._admit()
        if not self._prefix_cache:
            self._pause_latest()
        self._pipeline.step()
        for job, segment in list(self._segments.items()):
            while segment.handle.can_read():
                for output in segment.handle.read().values():
                    for token, logprob in zip(output.generated_ids, output.generated_log_probs, strict=True):
                        segment.written += 1
                        if segment.length >= len(job.prompt) and not job.is_done:
                            job.write(NewToken(token, None if job.logprobs is None else logprob))
            if (status := segment.handle.get_status()) != openvino_genai.GenerationStatus.RUNNING:
                del self._segments[job]
                if status != openvino_genai.GenerationStatus.FINISHED or not segment.written:
                    job.end(Failed(RuntimeError(f"OpenVINO GenAI gave up a sequence as {status.name}")))
            elif job.is_done:
                self._release(job)

    def _admit(self) -> None:
        """Start the next segments, oldest first, for as long as the cache has room for them."""
        if not (waiting := [job for job in self._jobs if job not in self._segments]):
            return
        is_busy = self._pipeline.has_non_finished_requests()
        taken = math.ceil(self._pipeline.get_metrics().cache_usage / 100 * self._blocks) if is_busy else 0
        taken += sum(segment.blocks_to_come for segment in self._segments.values())
        for job in waiting:
            if not (self._prefix_cache and waits_for_prefix(job, self._segments)):
                segment = self._next_segment(job)
                taken += segment.blocks_to_come
                if taken > self._blocks or len(self._segments) >= _MAX_SEGMENTS:
                    return
                self._start(job, segment)

    def _pause_latest(self) -> None:
        """End the latest jobs' segments a block before the cache would run out. `_admit` starts their next ones."""
        excess = sum(segment.blocks_promised for segment in self._segments.values()) - self._blocks
        for job in reversed(self._jobs):
            if excess > 0 and (segment := self._segments.get(job)) and segment.may_pause:
                self._segments.pop(job).handle.cancel()
                excess -= segment.blocks_promised

    def _next_segment(self, job: Job) -> _Segment:
        assert job.options
        length, left = len(job.prompt) + len(job.written), job.options.max_new_tokens - len(job.written)
        if self._prefix_cache:
            if not job.written and (part := self._read.get(job, 0) + _READ_TOKENS) < length:
                return _Segment(None, part, 1)
            return _Segment(None, length, min(left, _WRITE_TOKENS))
        if job.options.samples and job.seed is not None:  # each segment is seeded anew, so load must not move its end
            return _Segment(None, length, min(left, max(length, _SEEDED_TOKENS)))
        return _Segment(None, length, left, may_pause=True)

    def _start(self, job: Job, segment: _Segment) -> None:
        import openvino

        try:
            prompt = openvino.Tensor(np.array([(job.prompt + job.written)[: segment.length]], np.int64))
            config = _config_for(job, segment.new_tokens)
            segment.handle = self._pipeline.add_request(next(self._numbers), prompt, config)
        except (RuntimeError, TypeError) as error:  # a value that it refuses
            job.end(Failed(error))
        else:
            self._segments[job], self._read[job] = segment, segment.length

    def _release(self, job: Job) -> None:
        self._read.pop(job, None)
        if (segment := self._segments.get(job)) and (segment.written or not self._prefix_cache):
            self._segments.pop(job).handle.cancel()
            if not self._segments and self._pipeline.has_non_finished_requests():
                self._pipeline.step()  # which frees the blocks, and computes nothing

    def _reset(self) -> None:
        self._segments, self._read, self._pipeline = {}, {}, None


def _blocks_for(tokens: int) -> int:
    return math.ceil(tokens / _BLOCK_TOKENS) + 1  # a spare, as it copies a shared block before it writes to that


def _config_for(job: Job, new_tokens: int) -> Any:
    import openvino_genai

    assert job.options and job.options.rules is not None
    options, rules = job.options, dict(job.options.rules)
    written = len(job.written)
    if "min_new_tokens" in rules:
        rules["min_new_tokens"] = max(min(rules["min_new_tokens"] - written, new_tokens), 0) if options.ends else 0
    return openvino_genai.GenerationConfig(
        max_new_tokens=new_tokens,
        eos_token_id=next(iter(options.ends), 0),
        stop_token_ids=set(options.ends),
        ignore_eos=not options.ends,
        do_sample=options.samples,
        rng_seed=(seed_of(job) + _SEED_STRIDE * written) % 2**32 if options.samples else 0,
        logprobs=int(job.logprobs is not None),
        **rules,
    )
