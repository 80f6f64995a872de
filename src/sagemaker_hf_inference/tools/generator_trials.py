"""For `optimize`: convert a generating model at each precision, and time it on the same prompts as the original."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.stock import is_stock
from sagemaker_hf_inference.generation.checking import run_all, sequences_for
from sagemaker_hf_inference.generation.generators.base import ConvertedGenerator, Sequence
from sagemaker_hf_inference.generation.loading import Original, converted, converter_for, original_of, resources_for
from sagemaker_hf_inference.tools.trial import Trial, agreed, timed

_PROMPTS_ALONE = 3


def try_generators(models: list[Any], holder: Any, options: EngineOptions) -> list[Trial]:
    kinds = [kind for model in models if is_stock(model) and (kind := converter_for(model))]
    if len(kinds) < len(models) or len({kind.name for kind in kinds}) > 1:
        names = ", ".join(type(model).__name__ for model in models)
        raise StartupError(f"No one engine converts {names}, so there is nothing to optimize. Serve it as it is.")
    originals = [original_of(model, holder, options) for model in models]
    alone = [_seconds_per_token(partial(_one_at_a_time, one.model), _seqs(one)[:_PROMPTS_ALONE]) for one in originals]
    speeds = [(seconds, seconds) for seconds in alone]
    first = timed(Trial("torch", "fp32", same="the original, timed one prompt at a time", generates=True), speeds)
    precisions = select.generator_entry(kinds[0].name, Choice(), on_cpu=True).cpu
    return [first, *(_try(kinds, originals, precision, options) for precision in precisions)]


def _try(
    kinds: list[type[ConvertedGenerator]], originals: list[Original], precision: str, options: EngineOptions
) -> Trial:
    trial = Trial(kinds[0].name, precision, generates=True)
    agreements, speeds = [], []
    print(f"Trying {trial.engine} at {precision}", file=sys.stderr)
    try:
        for kind, original in zip(kinds, originals, strict=True):
            made = converted(kind, original, precision, resources_for(original.model, options), options)
            agreements.append(made.agreement)
            trial.folders.append(str(made.folder))
            run, seqs = partial(run_all, made.generator), _seqs(original)
            alone = statistics.fmean(_seconds_per_token(run, [seq]) for seq in seqs[:_PROMPTS_ALONE])
            speeds.append((alone, _seconds_per_token(run, seqs[_PROMPTS_ALONE:] or _seqs(original))))
    except CompileError as error:
        return Trial(trial.engine, precision, str(error))
    return timed(agreed(trial, agreements), speeds)


def _seqs(original: Original) -> list[Sequence]:
    return sequences_for(original.model, original.samples, "int8", sys.maxsize)


def _seconds_per_token(run: Callable[[list[Sequence]], None], seqs: list[Sequence]) -> float:
    started = time.perf_counter()
    run(seqs)
    return (time.perf_counter() - started) / sum(len(seq.tokens) for seq in seqs)


def _one_at_a_time(model: Any, seqs: list[Sequence]) -> None:
    import torch
    from transformers import GenerationMixin

    for seq in seqs:
        inputs = {"input_ids": torch.tensor([seq.prompt])}
        if seq.source is not None:
            inputs = {"inputs": torch.from_numpy(seq.source)[None], "decoder_input_ids": inputs["input_ids"]}
        options = {"max_new_tokens": seq.params.max_new_tokens, "do_sample": False, "num_beams": 1}
        seq.finish_with(GenerationMixin.generate(model, **inputs, **options)[0, len(seq.prompt) :].tolist())
