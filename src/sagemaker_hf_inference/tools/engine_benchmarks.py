"""The process behind `optimize`: compile a model for each engine and precision, and time them on the same inputs."""

import statistics
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.codecs.samples import read_sample_bodies
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends import prebuilt
from sagemaker_hf_inference.engines.backends.eager import eager_engine, is_torch
from sagemaker_hf_inference.engines.backends.onnx import RUNTIMES
from sagemaker_hf_inference.engines.base import Arrays, CompileError, Engine, length_of
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import check
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile.compiler import Compiler, Manifest
from sagemaker_hf_inference.engines.compile.subprocesses import run_in_child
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

_TIMED_ROWS = 200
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
    compiled = []
    for engine, precision in COMPILED:
        compilers = (Compiler(RUNTIMES[engine], model, samples, precision, options) for model, samples in targets)
        compiled.append(Benchmark(engine, precision).run(map(_compiled, compilers)))
    originals = (_timed(eager_engine(model, samples.rows), samples.rows) for model, samples in targets)
    return [Benchmark("torch", "fp32", same="the original").run(originals), *compiled]


def _run_samples(service: HandlerService) -> None:
    """So that a script loads the models that it loads only in requests."""
    if path := service.settings.samples:
        bodies = read_sample_bodies(Path(path), service.settings, None)
        answer_whole(service, [Request("sample", body, {"content-type": kind}) for body, kind in bodies])


def _compiled(compiler: Compiler) -> Measurement:
    if compiler.precision == "half" and not hardware.has_bf16():
        raise CompileError("this processor has no bf16")
    folder = compiler.compile()
    # In a child, so that no runtime's threads or memory weigh on the next one's figures.
    timing = run_in_child(partial(_open_and_time, compiler, folder), compiler.options.timeout)
    return timing._replace(agreement=Manifest.read(folder).agreement, folder=folder)


def _open_and_time(compiler: Compiler, folder: Path) -> Measurement:
    return _timed(compiler.open(folder), compiler.samples.rows)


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
    yield _timed(engine, rows)._replace(agreement=check(engine, original, rows), folder=folder)


def _timed(engine: Engine, rows: Sequence[Arrays]) -> Measurement:
    """The median time of a row of middle length alone, and the mean time of a row in batches."""
    rows = sorted(rows[:_TIMED_ROWS], key=length_of)
    alone = timeit.repeat(partial(run_all, engine, [rows[len(rows) // 2]]), number=1, repeat=9)
    together = timeit.repeat(partial(run_all, engine, rows), number=1, repeat=2)
    return Measurement(statistics.median(alone), min(together) / len(rows))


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
