"""Open the generators that a model should have. Each is checked against the live model, also one from the cache."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.adapters.selection import using
from sagemaker_hf_inference.engines.base import CompileError, first_line
from sagemaker_hf_inference.engines.checking.agreement import log_passed
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile import cache
from sagemaker_hf_inference.engines.discovery import modules_within, preprocessor_for, samples_for
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.stand_ins import has_adapter, merged
from sagemaker_hf_inference.engines.stock import can_overlap, is_stock
from sagemaker_hf_inference.generation.checking import TokenAgreement, check
from sagemaker_hf_inference.generation.generate import ATTRIBUTE, Generators, generators_of
from sagemaker_hf_inference.generation.generators.base import ConvertedGenerator, Generator, Resources
from sagemaker_hf_inference.generation.generators.continuous import ContinuousGenerator
from sagemaker_hf_inference.generation.generators.ctranslate import TextGenerator, WhisperGenerator
from sagemaker_hf_inference.generation.generators.openvino import OpenVinoGenerator
from sagemaker_hf_inference.generation.generators.stepwise import StepwiseGenerator

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES, _CPU_CACHE_TOKENS = 512 * MIB, 8192  # whichever is more
_MIN_CACHE_TOKENS, _MAX_CACHE_TOKENS = 256, 2**16
_SHARE_OF_MEMORY = 0.25  # of what is free


@dataclass(frozen=True)
class Original:
    """A model, with what is needed to convert and check it."""

    model: Any
    tokenizer: Any
    samples: Samples | None  # none for Whisper

    def to_convert(self) -> "Original":
        """With any adapter merged in."""
        try:
            return replace(self, model=merged(self.model)) if has_adapter(self.model) else self
        except Exception as error:  # each kind of adapter refuses in its own way
            raise CompileError(f"its adapter cannot be merged ({first_line(error)})") from None


@dataclass(frozen=True)
class Converted:
    generator: ConvertedGenerator
    folder: Path
    agreement: TokenAgreement


def generators_within(holder: Any) -> list[Generators]:
    return list(filter(None, map(generators_of, modules_within(holder))))


@using(None)
def open_generators(model: Any, holder: Any, options: EngineOptions) -> None:
    """Give a model that writes text its generators. An engine or a precision that was named must work."""
    from sagemaker_hf_inference.engines.watch import Watch

    is_left_alone = options.from_load_fn and select.is_plain_torch(options.choice) and not options.batches_hooks
    if is_left_alone or generators_of(model):
        return
    if select.named_encoders(holder, options.choice):
        options = replace(options, choice=Choice())
    resources = resources_for(model, options)
    original = partial(original_of, model, holder, options)
    fast = _open_converted(original, model, resources, options)
    overlaps = options.overlaps and can_overlap(model)
    if not (fast or overlaps):
        return
    generators = Generators(model, [fast] if fast else [], StepwiseGenerator(model, resources) if overlaps else None)
    if overlaps and not model.config.is_encoder_decoder:
        open_continuous = partial(_open_continuous, original, resources)
        if fast:  # so its cache may never be needed
            generators.open_fallback = open_continuous
        elif continuous := open_continuous():
            generators.ready.append(continuous)
    vars(model)[ATTRIBUTE] = generators
    generators.watch = Watch(model) if options.in_script else None


def original_of(model: Any, holder: Any, options: EngineOptions) -> Original:
    if model.main_input_name == "input_ids":
        return Original(model, None, samples_for(model, holder, options))
    return Original(model, preprocessor_for(holder, model, options, "AutoTokenizer"), None)


def resources_for(model: Any, options: EngineOptions) -> Resources:
    cache_tokens = options.kv_cache_tokens or _cache_tokens(model)
    return Resources(options.threads, cache_tokens, options.batch_size, options.prefix_cache, options.is_adaptable)


def _cache_tokens(model: Any) -> int:
    """The default size of the KV cache, in tokens, from the model's shape and the free memory."""
    import torch

    config, on_cpu = model.config, model.device.type == "cpu"
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 1024) // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    layers = getattr(config, "num_hidden_layers", 1)
    token_bytes = 2 * layers * kv_heads * width * (4 if on_cpu else model.dtype.itemsize)  # a key and a value
    free = torch.cuda.mem_get_info(model.device)[0] if model.device.type == "cuda" else hardware.free_memory_bytes()
    wanted = max(_CPU_CACHE_BYTES // token_bytes, _CPU_CACHE_TOKENS) if on_cpu else _MAX_CACHE_TOKENS
    return max(_MIN_CACHE_TOKENS, min(wanted, int(_SHARE_OF_MEMORY * free / token_bytes), _MAX_CACHE_TOKENS))


def _open_converted(
    original: Callable[[], Original], model: Any, resources: Resources, options: EngineOptions
) -> Generator | None:
    asked = options.choice
    kind = converter_for(model) if is_stock(model, with_peft=True) and not model.training else None
    entry = select.generator_entry(kind.name if kind else None, asked, on_cpu=model.device.type == "cpu")
    if not kind or entry.engine == "torch":
        return None
    try:
        if asked.may_fall_back and 2 * model.get_memory_footprint() > hardware.free_memory_bytes():
            raise CompileError("there is too little memory for a second copy of its weights")
        return converted(kind, original(), asked.precision or "fp32", resources, options).generator
    except Exception as error:  # the model works without, so nothing here may stop it unasked
        if isinstance(error, StartupError) and not options.is_implicit:
            raise
        select.refuse_or_warn(entry, asked, asked.precision, CompileError(first_line(error)))
        return None


@using(None)
def _open_continuous(original: Callable[[], Original], resources: Resources) -> Generator | None:
    try:
        target = original()
        generator = ContinuousGenerator(target.model, resources)
        logger.info("Checked against the original model: %s", check(generator, target.model, target.samples))
    except Exception as error:
        logger.warning("Requests take turns on `generate`, as continuous batching failed: %s", first_line(error))
        return None
    return generator


def converter_for(model: Any) -> type[ConvertedGenerator] | None:
    """The generator that knows a model's architecture, if any does."""
    if is_transformers_before(4, 56):  # whose `generate` cannot be stopped before its loop, to say what a call asks for
        return None
    return next((kind for kind in (OpenVinoGenerator, TextGenerator, WhisperGenerator) if kind.supports(model)), None)


def converted(
    kind: type[ConvertedGenerator], original: Original, precision: str, resources: Resources, options: EngineOptions
) -> Converted:
    def opened(folder: Path) -> Converted:
        generator = kind(folder, original.model, precision, resources)
        agreement = check(generator, original.model, original.samples)
        log_passed(agreement, precision)
        return Converted(generator, folder, agreement)

    try:
        kind.version()
    except PackageNotFoundError as error:
        raise CompileError(f"the package {error.name} is missing; it comes with the extra `torch`") from None
    source = original.to_convert()
    entry = cache.CacheEntry(source.model, kind, precision, options)
    return entry.open(opened, partial(_convert, kind, source, precision))


def _convert(kind: type[ConvertedGenerator], original: Original, precision: str, draft: Path) -> None:
    import torch

    with torch.no_grad():
        kind.convert(original.model, original.tokenizer, precision, draft)
