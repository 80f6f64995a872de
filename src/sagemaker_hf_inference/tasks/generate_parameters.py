"""The parameters of `generate`, of chat templates and of Text Generation Inference, which several tasks take."""

import functools
import re
from typing import Any, Literal

from sagemaker_hf_inference.core.generation import (
    Alternatives,
    GenerateOptions,
    SamplingParams,
    ServerOptions,
    Stop,
    TokenId,
)
from sagemaker_hf_inference.tasks import kinds
from sagemaker_hf_inference.tasks.parameters import Fields, Struct, each, fields_of, struct


def is_temperature(value: float) -> bool:
    return not 0 < value < 1e-6  # which would make the scores infinite


def _false(reason: str) -> Any:
    return kinds.where(bool, lambda value: not value, f"false, as {reason}")


_CACHE = Literal["dynamic", "dynamic_full", "static", "sliding_window", "hybrid", "offloaded", "offloaded_static"]
_WATERMARK = struct(
    greenlist_ratio=kinds.never_null(kinds.FRACTION),
    bias=kinds.never_null(kinds.number(-1000, 1000)),
    hashing_key=kinds.never_null(kinds.whole(0)),
    seeding_scheme=kinds.never_null(Literal["lefthash", "selfhash"]),
    context_width=kinds.never_null(kinds.whole(1, 100)),
)
GENERATE = struct(
    GenerateOptions,
    **each("max_length prefill_chunk_size", kinds.whole()),
    **each("num_beams num_return_sequences num_beam_groups", kinds.never_null(kinds.whole())),
    **each("use_cache remove_invalid_values token_healing low_memory disable_compile use_mtp", bool),
    **each("return_dict_in_generate output_scores output_logits output_attentions output_hidden_states", bool),
    **each("top_h typical_p epsilon_cutoff eta_cutoff penalty_alpha diversity_penalty max_time", kinds.number()),
    **each("prompt_lookup_num_tokens max_matching_ngram_size num_assistant_tokens", kinds.whole(1, 100)),
    **each("min_length bos_token_id", kinds.whole(0)),
    length_penalty=kinds.never_null(kinds.number(-50, 50)),
    decoder_start_token_id=kinds.never_null(TokenId),
    pad_token_id=kinds.whole(-1),
    encoder_repetition_penalty=kinds.number(1e-3, 1e3),
    encoder_no_repeat_ngram_size=kinds.whole(0, 1000),
    guidance_scale=kinds.number(-50, 50),
    exponential_decay_length_penalty=kinds.pair(kinds.whole(0), kinds.number(0, 2)),
    temperature=kinds.where(kinds.number(), is_temperature, "0, or a number from 1e-06 to 1000000"),
    stop_strings=Stop,
    watermarking_config=_WATERMARK,
    cache_implementation=kinds.for_callers(_CACHE),
    trust_remote_code=kinds.for_callers(_false("a request cannot run code")),
)
GENERATE_TEXT = struct(GENERATE, return_dict_in_generate=_false("this task answers with text"))
DECODING = struct(
    **each("return_full_text return_tensors return_text clean_up_tokenization_spaces skip_special_tokens", bool)
)
CHAT_TEMPLATE = struct(**each("tools documents", kinds.list_of(dict, 1000)), continue_final_message=bool | kinds.NAME)
# Our own text tasks follow these too, most of which are Text Generation Inference's.
BEYOND_GENERATE = struct(
    SamplingParams,
    ServerOptions,
    **each("stop stop_sequences", Stop),
    **each("watermark decoder_input_details", _false("it is not supported")),
    seed=kinds.SEED,
    adapter_id=kinds.where(str, lambda value: False, "null, as there are no adapters"),
    best_of=kinds.whole(1, 1),
    details=bool,
    top_n_tokens=Alternatives,
    truncate=kinds.whole(1, 2**20),
)


def with_template_variables(known: Fields, pipeline: Any) -> Fields:
    """`known`, with the variables that the model's chat templates read, such as enable_thinking."""
    if not (templates := getattr(getattr(pipeline, "processor", None) or pipeline.tokenizer, "chat_template", None)):
        return known
    named = tuple(templates.items()) if isinstance(templates, dict) else (("default", templates),)
    own, nested = map(fields_of, _variables_of(named))
    if "tokenizer_encode_kwargs" in known:
        return {**known, **nested}
    return {**known, **own, **known}  # in this order, a refusal lists the usual names first


@functools.cache
def _variables_of(templates: tuple[tuple[str, str], ...]) -> tuple[Struct, Struct]:
    """The variables and the choice of a template: as parameters, and within "tokenizer_encode_kwargs"."""
    words = {word for _, template in templates for word in re.findall(r"\b(?!__)[A-Za-z_]\w*", template, re.ASCII)}
    taken = {"messages", "conversation", "self", "add_generation_prompt", "tokenize", "return_dict", "return_tensors"}
    names = [name for name, _ in templates]
    choice = f"the name of one of the model's own templates: {', '.join(names)}. A request cannot bring its own"
    variables = dict.fromkeys(
        words - taken - fields_of(CHAT_TEMPLATE).keys(), kinds.SCALAR | kinds.list_of(kinds.SCALAR, 100)
    )
    own = struct(**variables | {"chat_template": kinds.for_callers(kinds.where(str, names.__contains__, choice))})
    return own, struct(tokenizer_encode_kwargs=struct(own, kinds.TOKENIZE))
