"""From a request's parameters, with those of Text Generation Inference, to a stock pipeline's arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.generation.grammar import Grammars
from sagemaker_hf_inference.tasks.generation.processors import Penalties, StopTexts

_STOPS = ("stop", "stop_sequences", "stop_strings")
_NEUTRAL = ("watermark", "best_of", "adapter_id", "decoder_input_details")  # whose one allowed value changes nothing
_FRACTIONAL = ("temperature", "top_p", "typical_p", "min_p", "repetition_penalty")  # JSON may write 1.0 as 1
_SPECULATIVE = ("prompt_lookup_num_tokens", "use_mtp")  # they change no answer, and take several tokens in one step
_OF_ONE_SEQUENCE = ("details", "top_n_tokens", "grammar")
_MAX_CHARACTERS_PER_TOKEN = 100


@dataclass
class Arguments:
    keywords: dict[str, Any]  # for the pipeline
    stops: list[str]
    seed: int | None
    has_details: bool = False
    alternatives: int = 0
    truncate: int | None = None


def plain_arguments(parameters: dict[str, Any], tokenizer: Any) -> Arguments:
    """The arguments for a pipeline that may read any parameter in its own way, so all but "stop" and "seed"."""
    keywords = dict(parameters)
    stops = _pop_stops(keywords, ("stop", "stop_strings"))
    seed = keywords.pop("seed", None)
    if keywords.get("stop_sequence") == []:
        del keywords["stop_sequence"]
    if keywords.get("min_length", 0) is None:
        keywords["min_length"] = 0
    return Arguments(keywords | ({"stop_strings": stops, "tokenizer": tokenizer} if stops else {}), stops, seed)


def stock_arguments(
    parameters: dict[str, Any], tokenizer: Any, grammars: Callable[[], Grammars], *, streams: bool
) -> Arguments:
    """The arguments for a stock pipeline. They serve one prompt only, as the logits processors keep state."""
    from transformers import LogitsProcessorList, StoppingCriteriaList

    given = {name: value for name, value in parameters.items() if name not in _NEUTRAL}
    stops = _pop_stops(given, _STOPS)
    arguments = plain_arguments(given, tokenizer)
    keywords = arguments.keywords
    arguments.stops = stops
    arguments.truncate = keywords.pop("truncate", None)
    arguments.alternatives = keywords.pop("top_n_tokens", None) or 0
    arguments.has_details = bool(keywords.pop("details", None) or arguments.alternatives)
    keywords |= {name: float(keywords[name]) for name in _FRACTIONAL if type(keywords.get(name)) is int}
    if keywords.get("temperature") == 0:
        keywords |= {"do_sample": False, "temperature": 1.0}
    if stops:
        criteria = [*(keywords.get("stopping_criteria") or ()), StopTexts(stops, tokenizer)]
        keywords["stopping_criteria"] = StoppingCriteriaList(criteria)

    processors: list[Any] = []
    presence = keywords.pop("presence_penalty", None) or 0
    frequency = keywords.pop("frequency_penalty", None) or 0
    if presence or frequency:
        processors.append(Penalties(presence, frequency))
    if grammar := keywords.pop("grammar", None):
        processors.append(grammars().constraint(grammar))
        keywords["clean_up_tokenization_spaces"] = False
    if processors:
        keywords["logits_processor"] = LogitsProcessorList([*(keywords.get("logits_processor") or ()), *processors])
    if streams or arguments.has_details or grammar:
        keywords |= {"num_beams": 1} | {name: None for name in _SPECULATIVE if name in keywords}
    return arguments


def require_one_sequence(parameters: dict[str, Any], *, streams: bool) -> None:
    asked = "A stream" if streams else next((f'"{name}"' for name in _OF_ONE_SEQUENCE if parameters.get(name)), None)
    if asked and any(parameters.get(name) not in (None, 1) for name in ("num_beams", "num_return_sequences")):
        raise InferenceError(f'{asked} follows one sequence. Leave out "num_beams" and "num_return_sequences".')


def last_tokens(text: str, count: int, tokenizer: Any) -> str:
    """The end of a text that has so many tokens, with those that the tokenizer adds."""
    text = text[-count * _MAX_CHARACTERS_PER_TOKEN :]
    count = max(count - tokenizer.num_special_tokens_to_add(), 1)
    encoded = tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=tokenizer.is_fast)
    if len(encoded["input_ids"]) <= count:
        return text
    if tokenizer.is_fast:
        return text[encoded["offset_mapping"][-count - 1][1] :] or text[-1:]
    return tokenizer.decode(encoded["input_ids"][-count:])


def _pop_stops(keywords: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    given = [keywords.pop(name, None) or [] for name in names]
    return [stop for stops in given for stop in ([stops] if isinstance(stops, str) else stops)]
