"""Learn what a call of `generate` means by letting it prepare, and stopping it before the model runs.

Arguments, the model's defaults and each release's own rules have then all had their say, so none can be missed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.generation.generators.base import Job, Options
from sagemaker_hf_inference.generation.generators.rules import is_self_contained, rules_of
from sagemaker_hf_inference.generation.generators.stepwise import option_of

_INPUTS = ("inputs", "input_ids", "input_features")
_ARGUMENTS = {*_INPUTS, "attention_mask", "decoder_input_ids", "generation_config", "logits_processor"}
_ARGUMENTS |= {"stopping_criteria", "streamer", "tokenizer"}
# The options of a GenerationConfig that a plan accounts for. Any other must be off, or as transformers sets it.
_READ_BY_PLANS = (
    "do_sample num_beams num_return_sequences length_penalty early_stopping "
    "bos_token_id eos_token_id pad_token_id decoder_start_token_id"
)
_BECOME_CRITERIA = "max_length max_new_tokens max_time stop_strings"
_BECOME_PROCESSORS = (  # which each generator judges for itself
    "min_length min_new_tokens temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff "
    "repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size "
    "bad_words_ids sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id "
    "watermarking_config exponential_decay_length_penalty remove_invalid_values renormalize_logits"
)
_CHANGE_NO_TOKEN = "use_cache disable_compile output_scores output_logits transformers_version"
_PLANNED_OPTIONS = f"{_READ_BY_PLANS} {_BECOME_CRITERIA} {_BECOME_PROCESSORS} {_CHANGE_NO_TOKEN}".split()
_PLAIN_CACHES = ("dynamic", "hybrid")
_SEARCHES = ("greedy_search", "sample", "beam_search")


@dataclass(frozen=True)
class Plan:
    """A call as one job for each row of its answer."""

    jobs: list[Job]
    input_ids: Any  # with which the answer's rows begin
    criteria: list[Any]  # for stopping, beside the length and the end tokens
    pad_id: int | None  # for rows that end before others


def plan_of(model: Any, generate: Callable[..., Any], keywords: dict[str, Any]) -> Plan | None:
    """The plan for a call, or None if only `generate` itself can answer it."""
    if is_transformers_before(4, 56):  # whose `generate` takes no function in place of its loop
        return None
    given = _given(keywords)
    inputs = [given[name] for name in _INPUTS if name in given]
    if len(inputs) != 1 or not _asks_only_for_tokens(model, given):
        return None
    try:
        prepared = _prepared(model, generate, keywords, inputs[0])
    except Exception:  # the real call will raise it too
        return None
    config, input_ids = prepared["generation_config"], prepared["input_ids"]
    beams, answers = config.num_beams or 1, config.num_return_sequences or 1
    if config.get_generation_mode().value not in _SEARCHES or (answers > 1 and (beams > 1 or _has_encoder(model))):
        return None
    from_caller = set(map(id, given.get("stopping_criteria", ())))
    built_in = {type(one).__name__: one for one in prepared["stopping_criteria"] if id(one) not in from_caller}
    length, end = built_in.get("MaxLengthCriteria"), built_in.get("EosTokenCriteria")
    criteria = [one for one in prepared["stopping_criteria"] if one is not length and one is not end]
    input_ids = input_ids[::beams]
    rows, width = input_ids.shape
    if length is None or length.max_length <= width or (beams > 1 and (criteria or "streamer" in given)):
        return None
    if criteria and end is None and rows > 1:  # whose rows then go on, though they have stopped
        return None

    ends = () if end is None else tuple(end.eos_token_id.tolist())
    processors = tuple(prepared["logits_processor"])
    rules = rules_of(processors, width, ends)
    if rules is None and rows > 1:  # an unknown processor may keep something for each row
        return None
    options = Options(length.max_length - width, ends, bool(config.do_sample), processors=processors, rules=rules)
    if beams > 1:
        options = replace(
            options, beams=beams, length_penalty=config.length_penalty, early_stopping=config.early_stopping
        )
    jobs = _jobs(model, options, input_ids, inputs[0], prepared.get("attention_mask"))
    if jobs is None:
        return None
    for job in jobs:
        job.generate, job.keywords = generate, keywords
    pad_id = None if config._pad_token_tensor is None else int(config._pad_token_tensor)
    if beams > 1 and ends and not pad_id:  # beam search pads with the end token then, also in place of id 0
        pad_id = ends[0]
    return Plan(jobs, input_ids, criteria, pad_id)


def _has_encoder(model: Any) -> bool:
    return model.config.is_encoder_decoder


def _given(keywords: dict[str, Any]) -> dict[str, Any]:
    unset = {"synced_gpus": False}  # as Whisper passes it
    return {name: value for name, value in keywords.items() if value is not None and value is not unset.get(name)}


def _asks_only_for_tokens(model: Any, given: dict[str, Any]) -> bool:
    if not all(name in _ARGUMENTS or hasattr(model.generation_config, name) for name in given):
        return False
    return all(not (value := option_of(model, given, name)) or value in safe for name, safe in _other_options().items())


@functools.cache
def _other_options() -> dict[str, tuple[Any, ...]]:
    """The options that no plan accounts for, each with the values at which that does no harm."""
    from transformers import GenerationConfig

    defaults = vars(GenerationConfig()) | getattr(GenerationConfig, "_get_default_generation_params", dict)()
    others = {name: (value,) for name, value in defaults.items() if name not in _PLANNED_OPTIONS and name[0] != "_"}
    return others | {"cache_implementation": _PLAIN_CACHES}


def is_pausable(model: Any, keywords: dict[str, Any]) -> bool:
    """Whether `generate` may run a call by turns with others, as its arguments are data and none is a script's code."""
    import torch
    from transformers.utils import ModelOutput

    given = _given(keywords)
    parts = [*given.get("logits_processor", ()), *given.get("stopping_criteria", ())]
    names = [name for name, value in given.items() if not isinstance(value, torch.Tensor | ModelOutput)]
    is_data = all(name in _ARGUMENTS - {"streamer"} or hasattr(model.generation_config, name) for name in names)
    return is_data and all(map(is_self_contained, parts)) and not option_of(model, keywords, "token_healing")


def _prepared(model: Any, generate: Callable[..., Any], keywords: dict[str, Any], inputs: Any) -> dict[str, Any]:
    """What `generate` hands to its loop."""
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    def instead_of_loop(model: Any, input_ids: Any, **prepared: Any) -> dict[str, Any]:
        return prepared | {"input_ids": input_ids}

    ours: dict[str, Any] = {"custom_generate": instead_of_loop, "streamer": None}
    if _has_encoder(model):  # which must not run
        ours["encoder_outputs"] = BaseModelOutput(torch.empty(len(inputs), 1, 1, device=inputs.device))
    return generate(**keywords | ours)


def _jobs(model: Any, options: Options, input_ids: Any, inputs: Any, mask: Any) -> list[Job] | None:
    """A job for each row, without its padding, unless that is anywhere but at the row's outer end."""
    rows = input_ids.tolist()
    if inputs.is_floating_point():
        features = inputs.detach().float().cpu().numpy()
        return [Job(options, row, one) for row, one in zip(rows, features, strict=True)] if inputs.ndim == 3 else None
    texts = inputs.tolist() if _has_encoder(model) else rows
    if mask is None and _has_encoder(model) and any(model.generation_config.pad_token_id in text for text in texts):
        return None  # releases differ on whether that is padding
    masks = [[1] * len(text) for text in texts] if mask is None else mask[:: options.beams].tolist()
    jobs: list[Job] = []
    for row, text, flags in zip(rows, texts, masks, strict=True):
        count = int(sum(flags))
        if not count or len(flags) != len(text) or flags != sorted(flags, reverse=_has_encoder(model)):
            return None
        if _has_encoder(model):
            jobs.append(Job(options, row, inputs[len(jobs), :count].long().cpu().numpy()))
        else:
            jobs.append(Job(options, row[-count:], padding=row[:-count]))
    return jobs
