"""The process behind `optimize`: compile a model for each engine and precision, and time them on the same rows."""

import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.handler.service import HandlerService
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.tools.trial import Trial, agreed, timed

if TYPE_CHECKING:
    from sagemaker_hf_inference.engines.backends.onnx import Session
    from sagemaker_hf_inference.engines.base import Arrays, Engine
    from sagemaker_hf_inference.engines.checking.samples import Samples
    from sagemaker_hf_inference.engines.options import EngineOptions

_TIMED_ROWS = 200
_SAVED_MODEL_ROWS = 20


def try_all(service: HandlerService) -> list[Trial]:
    """Try each engine that can be compiled from a model, which has been loaded as it was saved."""
    from sagemaker_hf_inference.engines import select
    from sagemaker_hf_inference.engines.backends import eager
    from sagemaker_hf_inference.engines.backends.eager import is_torch
    from sagemaker_hf_inference.handler import acceleration
    from sagemaker_hf_inference.patches.engines.discovery import models_within, writes_text
    from sagemaker_hf_inference.tools.generator_trials import try_generators

    ours = acceleration.options()
    targets = service.task.encoders(ours)
    if select.wants_tensorflow(ours.choice) and len(targets) == 1 and not hasattr(targets[0][0], "stored_engine"):
        return [_try_saved_model(*targets[0], ours)]
    if not targets and hasattr(getattr(service.task.model, "model", None), "active_peft_config"):
        raise StartupError("This adapter cannot be merged, so it generates only on torch. Serve it as it is.")
    if not targets and (writers := list(filter(writes_text, models_within(service.task.model)))):
        return try_generators(writers, service.task.model, ours)
    if not targets or any(hasattr(model, "stored_engine") or not is_torch(model) for model, _ in targets):
        raise StartupError(
            "Only PyTorch models that encode, or generate text, can be optimized. Serve this one as it is."
        )
    choices = [(entry.session, precision) for entry in select.ENGINES if entry.session for precision in entry.cpu]
    trials = [_try(targets, ours, *choice) for choice in choices]
    speeds = [_speed(eager.eager_engine(model, samples.rows), samples.rows) for model, samples in targets]
    return [timed(Trial("torch", "fp32", same="the original"), speeds), *trials]


def _try(
    targets: list[tuple[Any, "Samples"]], options: "EngineOptions", runtime: type["Session"], precision: str
) -> Trial:
    from sagemaker_hf_inference.engines.compile import compiler, subprocesses

    if precision == "half" and not hardware.has_bf16():
        return Trial(runtime.name, precision, "this processor has no bf16")
    trial = Trial(runtime.name, precision)
    agreements, speeds = [], []
    print(f"Trying {runtime.name} at {precision}", file=sys.stderr)
    try:
        for model, samples in targets:
            compiling = compiler.Compiler(runtime, model, samples, precision, options)
            folder = compiling.cache_entry().build(Path, compiling.write)
            # In a child, so that no runtime's threads or memory weigh on the next one's figures.
            speed = subprocesses.run_in_child(partial(_measure, compiling, folder), options.timeout)
            agreement = compiler.Manifest.read(folder).agreement
            agreements.append(agreement)
            speeds.append(speed)
            trial.folders.append(str(folder))
    except (CompileError, StartupError) as error:
        return Trial(runtime.name, precision, str(error))
    return timed(agreed(trial, agreements), speeds)


def _measure(compiling: Any, folder: Path) -> tuple[float, float]:
    return _speed(compiling.open(folder), compiling.samples.rows)


def _try_saved_model(model: Any, samples: "Samples", options: "EngineOptions") -> Trial:
    import transformers

    from sagemaker_hf_inference.engines import batching
    from sagemaker_hf_inference.engines.backends import eager, tensorflow
    from sagemaker_hf_inference.engines.checking import agreement
    from sagemaker_hf_inference.engines.checking.agreement import reference_answers

    folder = options.cache / optimized.FIRST_VERSION
    original = eager.eager_engine(model, samples.rows)
    tensorflow.write_saved_model(model, original.signature, folder)
    engine = tensorflow.SavedModelEngine(folder, model.config)
    engine.signature = original.signature
    if find_spec("torch") and options.folder and not any(options.folder.glob("tf_model*")):
        checkpoint = getattr(transformers, type(model).__name__.removeprefix("TF")).from_pretrained(options.folder)
        original = eager.eager_engine(checkpoint, samples.rows)
    rows, answers = reference_answers(original, samples.rows[:_SAVED_MODEL_ROWS])
    found = agreement.compare(answers, batching.run_all(engine, rows))
    if not found.holds_for("fp32"):
        return Trial("tensorflow", "fp32", f"its answers differ from the original's ({found})")
    trial = Trial("tensorflow", "fp32", same=found.summary, drift=found.drift, folders=[str(folder)])
    return timed(trial, [_speed(engine, rows)])


def _speed(engine: "Engine", rows: Sequence["Arrays"]) -> tuple[float, float]:
    """Seconds for a row: the median alone, and the mean in batches."""
    from sagemaker_hf_inference.engines.base import length_of
    from sagemaker_hf_inference.engines.batching import run_all

    def seconds(some: Sequence["Arrays"]) -> float:
        started = time.perf_counter()
        run_all(engine, some)
        return time.perf_counter() - started

    rows = sorted(rows[:_TIMED_ROWS], key=length_of)
    middle = rows[len(rows) // 2]
    alone = statistics.median(seconds([middle]) for _ in range(9))
    return alone, min(seconds(rows), seconds(rows)) / len(rows)
