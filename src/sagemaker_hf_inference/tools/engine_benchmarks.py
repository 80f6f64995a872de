"""The process behind `optimize`: compile a model for each engine and precision, and time them on the same inputs."""

import copy
import math
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from sagemaker_hf_inference.codecs.samples import read_sample_bodies
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.engines import select, timing
from sagemaker_hf_inference.engines.backends import prebuilt
from sagemaker_hf_inference.engines.backends.eager import TorchEngine, eager_engine, is_torch
from sagemaker_hf_inference.engines.backends.onnx import RUNTIMES
from sagemaker_hf_inference.engines.base import Arrays, CompileError, Engine
from sagemaker_hf_inference.engines.checking.agreement import check
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile.compiler import Compiler, Manifest, open_engine
from sagemaker_hf_inference.engines.discovery import models_within, writes_text
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.stock import is_stock
from sagemaker_hf_inference.generation import checking, loading
from sagemaker_hf_inference.generation.generators import base as generators
from sagemaker_hf_inference.handler import acceleration
from sagemaker_hf_inference.handler.service import HandlerService
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.tools.optimize import COMPILED, Benchmark, Measurement
from sagemaker_hf_inference.workers.loop import answer_whole

_TIMED_TOKENS = 1024
_QUIET_SECONDS, _BUSY_PERCENT = 0.25, 25
_SAVED_MODEL_ROWS = 20
_PROMPTS_ALONE = 3


def benchmark_all(service: HandlerService) -> list[Benchmark]:
    """Try each engine that can be compiled from a model, which has been loaded as it was saved."""
    options = acceleration.options()
    service.models.settle(partial(_run_samples, service))
    targets, holder = service.models.for_optimize(options)
    if select.wants_tensorflow(options.choice) and len(targets) == 1 and not hasattr(targets[0][0], "stored_engine"):
        return [Benchmark("tensorflow", "fp32").run(_as_saved_model(*targets[0], options))]
    if not targets and hasattr(getattr(service.task.model, "model", None), "active_peft_config"):
        raise StartupError("This adapter cannot be merged, so it generates only on torch. Serve it as it is.")
    if not targets and (generating := list(filter(writes_text, models_within(holder)))):
        return _benchmark_generators(generating, holder, options)
    if not targets or any(hasattr(model, "stored_engine") or not is_torch(model) for model, _ in targets):
        raise StartupError(
            "Only PyTorch models that encode, or generate text, can be optimized. Serve this one as it is."
            + (" If the script loads it in a request, give --samples." if service.description.script else "")
        )
    return _benchmark_encoders(targets, options)


def _benchmark_encoders(targets: Sequence[tuple[Any, Samples]], options: EngineOptions) -> list[Benchmark]:
    """All are compiled before any is opened, as a runtime's threads would not survive the compiler's fork."""
    results = [Benchmark("torch", "fp32", same="the original")]
    on_torch = hardware.has_bf16() and all(select.rivals(model, "half", options) for model, _ in targets)
    for engine, precision in [*COMPILED, *([("torch", "half")] if on_torch else [])]:
        compilers = (Compiler((engine,), model, samples, precision, options) for model, samples in targets)
        results.append(Benchmark(engine, precision).run(map(_compiled, compilers)))
    threads, clock = _fair_timing(options.threads)
    for precision in dict.fromkeys(one.precision for one in results if not one.failure):
        rivals = [one for one in results if one.precision == precision and not one.failure]
        each = [
            _timed([_opened(one, place, model, samples, threads) for one in rivals], samples.rows, clock)
            for place, (model, samples) in enumerate(targets)
        ]
        for one, (seconds, in_batches) in zip(rivals, np.sum(each, axis=0).T.tolist(), strict=True):
            one.milliseconds, one.per_second = 1000 * seconds, 1 / in_batches
    return results


def _run_samples(service: HandlerService) -> None:
    """So that a script loads the models that it loads only in requests."""
    if path := service.settings.samples:
        bodies = read_sample_bodies(Path(path), service.settings, None)
        answer_whole(service, [Request("sample", body, {"content-type": kind}) for body, kind in bodies])


def _fair_timing(threads: int) -> tuple[int, timing.Clock]:
    """The threads and the clock to time with. Threads that wait for busy cores slow some runtimes more than others."""
    import torch

    if psutil.cpu_percent(_QUIET_SECONDS) < _BUSY_PERCENT:
        return threads, time.perf_counter
    print("Other programs are busy, so the figures are for one thread, by its processor time", file=sys.stderr)
    torch.set_num_threads(1)
    return 1, time.process_time


def _compiled(compiler: Compiler) -> Measurement:
    """With no times yet."""
    if compiler.precision == "half" and not hardware.has_bf16():
        raise CompileError("this processor has no bf16")
    folder = compiler.compile()
    manifest = Manifest.read(folder)
    if manifest.note:
        print(f"To keep the original's answers, {manifest.note}", file=sys.stderr)
    return Measurement(math.inf, math.inf, manifest.agreement, folder if manifest.runtime in RUNTIMES else None)


def _opened(benchmark: Benchmark, place: int, model: Any, samples: Samples, threads: int) -> Engine:
    if benchmark.engine in RUNTIMES:
        return open_engine(benchmark.folders[place], RUNTIMES[benchmark.engine], benchmark.precision, threads)
    signature = eager_engine(model, samples.rows).signature
    return TorchEngine(copy.deepcopy(model).bfloat16() if benchmark.precision == "half" else model, signature)


def _as_saved_model(model: Any, samples: Samples, options: EngineOptions) -> Iterator[Measurement]:
    import transformers

    folder, rows = options.cache / optimized.FIRST_VERSION, samples.rows[:_SAVED_MODEL_ROWS]
    original = eager_engine(model, samples.rows)
    prebuilt.write_saved_model(model, original.signature, folder)
    engine = prebuilt.open_saved_model(folder, None)
    engine.signature = original.signature
    if find_spec("torch") and options.folder and not any(options.folder.glob("tf_model*")):
        checkpoint = getattr(transformers, type(model).__name__.removeprefix("TF")).from_pretrained(options.folder)
        original = eager_engine(checkpoint, samples.rows)
    (alone,), (batched,) = _timed([engine], rows, time.perf_counter)
    yield Measurement(alone, batched, check(engine, original, rows), folder)


def _timed(engines: Sequence[Engine], rows: Sequence[Arrays], clock: timing.Clock) -> tuple[list[float], list[float]]:
    """The seconds of each engine for a row of middle length alone, and for a row in batches."""
    alone, batched = (timing.seconds_per_row(engines, rows, tokens, clock) for tokens in (1, _TIMED_TOKENS))
    return alone, batched


def _benchmark_generators(models: list[Any], holder: Any, options: EngineOptions) -> list[Benchmark]:
    kinds = [kind for model in models if is_stock(model, with_peft=True) and (kind := loading.converter_for(model))]
    if len(kinds) < len(models) or len({kind.name for kind in kinds}) > 1:
        names = ", ".join(type(model).__name__ for model in models)
        raise StartupError(f"No one engine converts {names}, so there is nothing to optimize. Serve it as it is.")
    originals = [loading.original_of(model, holder, options) for model in models]
    on_torch = Benchmark("torch", "fp32", generates=True, same="the original, timed one prompt at a time")
    results = [on_torch.run(map(_timed_generate, originals))]
    for precision in select.generator_entry(kinds[0].name, Choice(), on_cpu=True).cpu:
        converted = map(partial(_converted, precision, options), kinds, originals)
        results.append(Benchmark(kinds[0].name, precision, generates=True).run(converted))
    return results


def _converted(precision: str, options: EngineOptions, kind: Any, original: loading.Original) -> Measurement:
    made = loading.converted(kind, original, precision, loading.resources_for(original.model, options), options)
    run, prompts = partial(checking.run_all, made.generator), _prompts(original)
    alone = statistics.fmean(_seconds_per_token(run, [one]) for one in prompts[:_PROMPTS_ALONE])
    batched = _seconds_per_token(run, prompts[_PROMPTS_ALONE:] or _prompts(original))
    return Measurement(alone, batched, made.agreement, made.folder)


def _timed_generate(original: loading.Original) -> Measurement:
    import torch
    from transformers import GenerationMixin

    def one_at_a_time(prompts: list[generators.Sequence]) -> None:
        for one in prompts:
            inputs = {"input_ids": torch.tensor([one.prompt])}
            if one.source is not None:
                inputs = {"inputs": torch.from_numpy(one.source)[None], "decoder_input_ids": inputs["input_ids"]}
            greedy = {"max_new_tokens": one.params.max_new_tokens, "do_sample": False, "num_beams": 1}
            one.finish_with(GenerationMixin.generate(original.model, **inputs, **greedy)[0, len(one.prompt) :].tolist())

    seconds = _seconds_per_token(one_at_a_time, _prompts(original)[:_PROMPTS_ALONE])
    return Measurement(seconds, seconds)


def _prompts(original: loading.Original) -> list[generators.Sequence]:
    return checking.sequences_for(original.model, original.samples, "int8", sys.maxsize)


def _seconds_per_token(run: Callable[[Any], None], prompts: list[generators.Sequence]) -> float:
    return timeit.timeit(partial(run, prompts), number=1) / sum(len(one.tokens) for one in prompts)
