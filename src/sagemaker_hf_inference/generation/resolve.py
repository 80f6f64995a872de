"""Learn what a call of `generate` means by letting it prepare, and stopping it before the model runs.

Arguments, the model's defaults and each release's own rules have then all had their say, so none can be missed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.core.generation import GenerateOptions, as_plain
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.generation.generators.base import ResolvedParams, Sequence
from sagemaker_hf_inference.generation.generators.stepwise import option_of
from sagemaker_hf_inference.generation.grammar import Constraint
from sagemaker_hf_inference.generation.processors import Penalties, is_self_contained

_INPUTS = ("inputs", "input_ids", "input_features")
_ARGUMENTS = {*_INPUTS, "attention_mask", "decoder_input_ids", "generation_config", "logits_processor"}
_ARGUMENTS |= {"stopping_criteria", "streamer", "tokenizer"}
_SEARCHES = ("greedy_search", "sample", "beam_search")
_PLAIN_CACHES = ("dynamic", "hybrid")

# The options of a GenerationConfig that `resolve` accounts for. Any other must be off, or as transformers sets it.
_FIELDS = GenerateOptions.__struct_fields__
_OTHER_PROCESSORS = (  # which the generators on torch follow, though they have no field
    *("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff", "watermarking_config", "remove_invalid_values"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty"),
)
_ACCOUNTED_FOR = {
    *(*_FIELDS, *_OTHER_PROCESSORS, "min_length", "max_length", "max_time", "stop_strings", "num_return_sequences"),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "disable_compile", "output_scores", "output_logits", "transformers_version"),  # change no token
}
_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_ONLY_FOR_BEAMS = ("length_penalty", "early_stopping")


@dataclass(frozen=True)
class ResolvedCall:
    """A call as one sequence for each row of its answer."""

    seqs: list[Sequence]
    input_ids: Any  # with which the answer's rows begin
    criteria: list[Any]  # for stopping, beside the length and the end tokens
    pad_id: int | None  # for rows that end before others


def resolve(model: Any, generate: Callable[..., Any], keywords: dict[str, Any]) -> ResolvedCall | None:
    """The sequences of a call, or None if only `generate` itself can answer it."""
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
    shares_work = answers > 1 and (beams > 1 or model.config.is_encoder_decoder)
    if config.get_generation_mode().value not in _SEARCHES or shares_work:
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

    eos_ids = [] if end is None else end.eos_token_id.tolist()
    fields = _options_in(config, width, has_eos=bool(eos_ids))
    own_processors = given.get("logits_processor", ())
    for processor in own_processors:
        fields |= _options_of(processor, width)
    if len(set(map(type, own_processors))) < len(own_processors):  # which one field cannot say
        fields["has_other_processors"] = True
    fields |= {"max_new_tokens": length.max_length - width, "eos_token_id": eos_ids}
    params = ResolvedParams(**fields)
    processors = tuple(prepared["logits_processor"])
    knows_rows = any(getattr(one, "prompt_ignore_length", None) is not None for one in processors)
    if rows > 1 and (params.has_state or knows_rows):  # as each row is given to the processors on its own
        return None
    seqs = _sequences(model, params, input_ids, inputs[0], prepared.get("attention_mask"))
    if seqs is None:
        return None
    for seq in seqs:
        seq.processors, seq.generate, seq.kwargs = processors, generate, keywords
    pad_id = None if config._pad_token_tensor is None else int(config._pad_token_tensor)
    if beams > 1 and eos_ids and not pad_id:  # beam search pads with the end token then, also in place of id 0
        pad_id = eos_ids[0]
    return ResolvedCall(seqs, input_ids, criteria, pad_id)


def _options_in(config: Any, width: int, *, has_eos: bool) -> dict[str, Any]:
    """The options of a prepared config that have an effect, after a prompt of `width` tokens."""
    values = {name: as_plain(getattr(config, name, None)) for name in (*_FIELDS, *_OTHER_PROCESSORS)}
    least = max(values["min_new_tokens"] or 0, (config.min_length or 0) - width)
    values["min_new_tokens"] = least if least and has_eos else None
    if width > 1:
        values["forced_bos_token_id"] = None
    if (values["top_p"] or 0) > 1:
        values["top_p"] = None
    unused = (() if config.do_sample else _ONLY_FOR_SAMPLING) + (() if (config.num_beams or 1) > 1 else _ONLY_FOR_BEAMS)
    off = _defaults() | {"top_k": 0, "renormalize_logits": False}
    found = {name: one for name, one in values.items() if name not in unused and one not in (None, [], off.get(name))}
    fields = {name: found.pop(name) for name in _FIELDS if name in found}
    return fields | {"has_other_processors": bool(found) or None}


def _options_of(processor: Any, width: int) -> dict[str, Any]:
    """What a logits processor that came with the call does. Whisper's `generate` hands the last three to its base."""
    if isinstance(processor, Penalties):
        return {"presence_penalty": processor.presence, "frequency_penalty": processor.frequency}
    if isinstance(processor, Constraint):
        return {"grammar": processor.grammar}
    match type(processor).__name__ if type(processor).__module__.startswith("transformers.") else None:
        case "SuppressTokensLogitsProcessor":
            return {"suppress_tokens": processor.suppress_tokens.tolist() or None}
        case "SuppressTokensAtBeginLogitsProcessor" if processor.begin_index == width:
            return {"begin_suppress_tokens": processor.begin_suppress_tokens.tolist() or None}
        case "WhisperTimeStampLogitsProcessor":
            return {"return_timestamps": True, "max_initial_timestamp_index": processor.max_initial_timestamp_index}
    return {"has_other_processors": True}


def _given(keywords: dict[str, Any]) -> dict[str, Any]:
    unset = {"synced_gpus": False}  # as Whisper passes it
    return {name: value for name, value in keywords.items() if value is not None and value is not unset.get(name)}


def _asks_only_for_tokens(model: Any, given: dict[str, Any]) -> bool:
    if not all(name in _ARGUMENTS or hasattr(model.generation_config, name) for name in given):
        return False
    others: dict[str, tuple[Any, ...]] = {
        name: (value,) for name, value in _defaults().items() if name not in _ACCOUNTED_FOR
    }
    others["cache_implementation"] = _PLAIN_CACHES
    return all(not (value := option_of(model, given, name)) or value in safe for name, safe in others.items())


@functools.cache
def _defaults() -> dict[str, Any]:
    from transformers import GenerationConfig

    defaults = vars(GenerationConfig()) | getattr(GenerationConfig, "_get_default_generation_params", dict)()
    return {name: value for name, value in defaults.items() if not name.startswith("_")}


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
    if model.config.is_encoder_decoder:  # which must not run
        ours["encoder_outputs"] = BaseModelOutput(torch.empty(len(inputs), 1, 1, device=inputs.device))
    return generate(**keywords | ours)


def _sequences(model: Any, params: ResolvedParams, input_ids: Any, inputs: Any, mask: Any) -> list[Sequence] | None:
    """A sequence for each row, without its padding, unless that is anywhere but at the row's outer end."""
    rows, has_encoder = input_ids.tolist(), model.config.is_encoder_decoder
    if inputs.is_floating_point():
        if inputs.ndim != 3:
            return None
        features = inputs.detach().float().cpu().numpy()
        return [Sequence(params, row, one) for row, one in zip(rows, features, strict=True)]
    texts = inputs.tolist() if has_encoder else rows
    if mask is None and has_encoder and any(model.generation_config.pad_token_id in text for text in texts):
        return None  # releases differ on whether that is padding
    masks = [[1] * len(text) for text in texts] if mask is None else mask[:: params.num_beams].tolist()
    seqs: list[Sequence] = []
    for row, text, flags in zip(rows, texts, masks, strict=True):
        count = int(sum(flags))
        if not count or len(flags) != len(text) or flags != sorted(flags, reverse=has_encoder):
            return None
        if has_encoder:
            seqs.append(Sequence(params, row, inputs[len(seqs), :count].long().cpu().numpy()))
        else:
            seqs.append(Sequence(params, row[-count:], padding=row[:-count]))
    return seqs
