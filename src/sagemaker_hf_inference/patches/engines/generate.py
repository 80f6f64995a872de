"""Translate the calls of `generate` that scripts and other libraries make, so that they run on the generators too."""

from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from sagemaker_hf_inference.core.coroutines import can_suspend, run_until_complete
from sagemaker_hf_inference.core.messages import GenerationUsage
from sagemaker_hf_inference.engines.adapters import selection
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.generation.detokenizer import StopCriterion
from sagemaker_hf_inference.generation.generate import (
    GenerateCall,
    Generators,
    Listener,
    generators_of,
    is_direct,
    listener,
    running,
    until_done,
)
from sagemaker_hf_inference.generation.generators.ctranslate import WhisperGenerator, language_sequence
from sagemaker_hf_inference.generation.loading import open_generators
from sagemaker_hf_inference.patches.registry import by_name, install, wraps

meter: ContextVar[GenerationUsage | None] = ContextVar("meter", default=None)  # the guard's, for the call within it


def install_generators(model: Any, holder: Any, options: EngineOptions) -> None:
    install(generate, detect_language)
    open_generators(model, holder, options)


# In the base class, as Whisper's own `generate` calls that one for each window.
@wraps("transformers.generation.utils:GenerationMixin.generate", releases=">=4.25")
def generate(original: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Runs a script's `generate` on the model's generators, which batch it with other requests' calls."""
    generators, heard_by = generators_of(model), listener.get()
    if is_direct.get() or not (generators or heard_by):
        return original(model, *arguments, **keywords)
    call = GenerateCall(partial(original, model), by_name(original, arguments, keywords), may_overlap=can_suspend())
    call.usage = meter.get() or call.usage
    if heard_by:
        call.request, call.output = heard_by.request, heard_by.output
        _use_own_stop_criterion(call.kwargs, heard_by, is_continued=not model.config.is_encoder_decoder)
    return run_until_complete((generators or Generators(model, [])).generate(call))


def _use_own_stop_criterion(kwargs: dict[str, Any], heard_by: Listener, *, is_continued: bool) -> None:
    """A script's own class of pipeline gets the stop texts as `stop_strings`, which would also match in the prompt."""
    from transformers import StoppingCriteriaList

    ids = kwargs.get("input_ids", kwargs.get("inputs"))
    if kwargs.get("stop_strings") == heard_by.request.stop and ids is not None:
        prompt = ids[0].tolist() if is_continued else []
        criterion = StopCriterion(heard_by.request, heard_by.chat, prompt, len(prompt) or 1)
        kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), criterion])
        del kwargs["stop_strings"]


@wraps("transformers.models.whisper.generation_whisper:WhisperGenerationMixin.detect_language", releases=">=4.56")
def detect_language(original: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Has Whisper's generator detect the language, so that it has the window encoded for the transcription too."""
    import torch

    from sagemaker_hf_inference.engines import watch

    given = {name: value for name, value in by_name(original, arguments, keywords).items() if value is not None}
    generators = generators_of(model)
    is_plain = "input_features" in given and given.keys() <= {
        "input_features",
        "generation_config",
        "num_segment_frames",
    }
    is_plain = is_plain and not selection.current().adapter_on(model)
    if generators and isinstance(generator := generators.preferred, WhisperGenerator) and is_plain:
        frames = given.get("num_segment_frames", 2 * model.config.max_source_positions)
        seqs = list(map(language_sequence, given["input_features"][:, :, :frames].detach().float().numpy()))
        if watch.in_plain_mode() and generators.is_current() and all(map(generator.accepts, seqs)):
            with suppress(Exception), running(generator, seqs, GenerationUsage()):  # the original may still succeed
                run_until_complete(until_done(generator, seqs))
            # The generator chooses among all languages, and a script may have left only some in the config.
            allowed = given.get("generation_config", model.generation_config).lang_to_id.values()
            if all(seq.tokens and seq.tokens[0].id in allowed for seq in seqs):
                return torch.tensor([seq.tokens[0].id for seq in seqs])
    return original(model, *arguments, **keywords)
