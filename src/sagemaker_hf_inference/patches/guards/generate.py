"""Check a call of a model's `generate`: that it loads no code, and what it would cost, before any of the work."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import GenerationUsage
from sagemaker_hf_inference.engines.base import TOKENS
from sagemaker_hf_inference.engines.discovery import writes_text
from sagemaker_hf_inference.engines.lookups import check_ids
from sagemaker_hf_inference.generation.generators.stepwise import option_of
from sagemaker_hf_inference.patches.engines import generate as adapter
from sagemaker_hf_inference.patches.guards import caller
from sagemaker_hf_inference.patches.registry import by_name, calls_namesake, edits, wrap_overrides, wraps
from sagemaker_hf_inference.tasks.generate_parameters import GENERATE, TOKEN_IDS_LOOKED_UP, check_token_ids
from sagemaker_hf_inference.tasks.generation import context_length
from sagemaker_hf_inference.tasks.parameters import Fields, check_parameters, fields_of, number, struct, text

# These change no answer, and a static cache takes all its memory at once and is compiled for each length.
_NOT_FOR_CALLERS = ("cache_implementation", "prefill_chunk_size")
_DEFAULT_LENGTH = 20  # transformers' own, where nothing sets one
_FLOAT_BYTES = 4


@wraps("transformers.generation_utils:GenerationMixin.generate", guard=True, releases="<4.25")
@wraps("transformers.generation_tf_utils:TFGenerationMixin.generate", guard=True, releases="<4.25")
@wraps("transformers.generation.tf_utils:TFGenerationMixin.generate", guard=True, releases=">=4.25,<5")
@wraps("transformers.generation.utils:GenerationMixin.generate", guard=True, releases=">=4.25")
def check_generate(generate: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Refuses options that run code, checks a caller's other options, and limits the tokens that are generated."""
    if (current := caller.current) is None:
        return generate(model, *arguments, **keywords)
    keywords = by_name(generate, arguments, keywords)
    with current.ending_stream(keywords.get("streamer")):
        current.refuse_code(keywords)
        return _Call(model, keywords, current).run(functools.partial(generate, model))


@edits("transformers.modeling_tf_utils:TFPreTrainedModel", guard=True, releases="<5")
@edits("transformers.modeling_utils:PreTrainedModel", guard=True)
def guard_own_generate(base: type) -> None:
    """Refuses code and limits the tokens for models that have their own `generate`, such as MusicGen."""
    wrap_overrides(base, "generate", _check_own_generate)


def _check_own_generate(generate: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if (current := caller.current) is None:
        return generate(model, *arguments, **keywords)
    with current.ending_stream(keywords.get("streamer")):
        given = by_name(generate, arguments, keywords)
        current.refuse_code(given)
        if not calls_namesake(generate):  # else the call that does the work is checked
            # It may have options of any kind.
            keywords = _checked(keywords, fields_of(GENERATE), current, all_names=False)
            _spend_on_own_loop(model, given | keywords, current)
        return generate(model, *arguments, **keywords)


def _spend_on_own_loop(model: Any, given: dict[str, Any], current: caller.Caller) -> None:
    """Charge all the tokens that are asked for, as the output may be sound or anything else."""
    defaults = given.get("generation_config") or getattr(model, "generation_config", None)

    def option(name: str) -> int:
        return given.get(name) or getattr(defaults, name, None) or 0

    beams = max(option("num_beams"), option("num_return_sequences"), 1)
    sequences = beams * _shape_of(_text_input(given))[0]
    Limit.BEAMS.check(beams, current.settings)
    current.budget.spend(Limit.SEQUENCES, sequences)
    current.budget.spend(Limit.GENERATED_TOKENS, sequences * (option("max_new_tokens") or option("max_length")))


def _checked(keywords: dict[str, Any], known: Fields, current: caller.Caller, *, all_names: bool) -> dict[str, Any]:
    checked = check_parameters(keywords, known, current.names, all_values=False, all_names=all_names)
    return {name: one for name, one in checked.items() if not (name in _NOT_FOR_CALLERS and current.names(name))}


class _Call:
    """One call of `generate`, which is checked, charged to the request's budget, and run."""

    def __init__(self, model: Any, keywords: dict[str, Any], current: caller.Caller) -> None:
        self._model, self._caller = model, current
        self._settings = current.settings
        self._keywords = _checked(keywords, _options_of(model.__class__), current, all_names=True)
        if isinstance(watermark := self._keywords.get("watermarking_config"), dict):  # only version 5 converts it
            self._keywords["watermarking_config"] = sys.modules["transformers"].WatermarkingConfig(**watermark)
        self._beams = max(self._option("num_beams") or 1, self._option("num_return_sequences") or 1)

        self._rows, self._input_tokens = _shape_of(_text_input(self._keywords))
        self._decoder_prompt = self._input_tokens  # the tokens that the new ones follow
        if model.config.is_encoder_decoder:
            self._decoder_prompt = _shape_of(self._keywords.get("decoder_input_ids"))[1] or 1

    def run(self, generate: Callable[..., Any]) -> Any:
        max_length = self._option("max_length") or _DEFAULT_LENGTH
        asked = self._option("max_new_tokens") or max(max_length - self._decoder_prompt, 1)
        sequences = self._rows * self._beams
        budget = self._caller.budget
        Limit.BEAMS.check(self._beams, self._settings)
        Limit.GENERATED_TOKENS.check(sequences * asked, self._settings)
        if (extras := adapter.extras.get()) and extras.on_token and is_transformers_before(4, 28):
            raise InferenceError("transformers before 4.28 can neither stream tokens nor list them. Pin a later one.")
        self._check_prompt()
        self._check_token_ids()
        context = context_length.of_decoder(self._model, self._settings)
        allowed = min(asked, self._room(context, asked))
        if self._beams > 1:
            Limit.BEAM_TOKENS.check(self._beams * (self._input_tokens + allowed), self._settings)
        self._check_extra_outputs(sequences, allowed)
        budget.spend(Limit.TOKENS, self._rows * self._input_tokens)
        budget.spend(Limit.SEQUENCES, sequences)
        budget.spend(Limit.GENERATED_TOKENS, sequences * allowed)

        output, written = self._metered(generate, {"max_new_tokens": allowed} if allowed < asked else {}, allowed)
        ids = getattr(output, "sequences", output)
        budget.spend(Limit.GENERATED_TOKENS, sequences * (written - allowed))
        may_fill_context = extras and extras.fills_context
        if written == allowed < asked and not may_fill_context and self._is_unfinished(ids):
            raise context.too_long(
                f"The text has {self._input_tokens} tokens, and its answer did not end within {allowed} more",
                context_length.max_tokens_option(allowed),
            )
        return output

    def _metered(self, generate: Callable[..., Any], changes: dict[str, Any], allowed: int) -> tuple[Any, int]:
        """The output, and the length of its new part. The tokens are counted for the request, even if it fails."""
        usage = GenerationUsage(self._rows * self._input_tokens)
        token = adapter.meter.set(usage)
        try:
            output = generate(**self._keywords | changes)
            given = self._keywords
            has_only_vectors = given.get("inputs_embeds") is not None and given.get("input_ids") is None
            repeated = 0 if has_only_vectors and not self._model.config.is_encoder_decoder else self._decoder_prompt
            rows, width = _shape_of(getattr(output, "sequences", output))
            written = min(allowed, max(width - repeated, 0))
            usage.new_tokens = usage.new_tokens or rows * written  # where no generator has seen them
            return output, written
        finally:
            adapter.meter.reset(token)
            self._caller.usage.add(usage)

    def _option(self, name: str) -> Any:
        return option_of(self._model, self._keywords, name)

    def _room(self, context: context_length.Context, asked: int) -> int:
        """The most new tokens that fit. More may be asked for, as an answer often ends sooner."""
        context_length.of_prompt(self._model, self._settings).check(self._input_tokens)
        room = context.tokens + 1 - self._decoder_prompt  # the last token is never read
        least = self._option("min_new_tokens") or (self._option("min_length") or 0) - self._decoder_prompt
        is_hopeless = context.is_hard and asked > context.tokens
        if room < max(1, min(least, asked)) or (is_hopeless and self._is_callers("max_new_tokens", "max_length")):
            option = context_length.max_tokens_option(room) if least <= room else ""
            raise context.too_long(f"The text has {self._input_tokens} tokens, and {asked} more are asked for", option)
        return room

    def _check_prompt(self) -> None:
        """Refuse a token that the model lacks now, before it can fail a batch. Others' own classes may have a use."""
        model = self._model
        ids: Any = self._keywords.get(TOKENS, self._keywords.get("inputs"))
        is_text = writes_text(model) and model.main_input_name == TOKENS and hasattr(ids, "cpu")
        if is_text and type(model).__module__.startswith("transformers."):
            size = getattr(model.get_input_embeddings(), "num_embeddings", None)
            check_ids({TOKENS: ids.cpu().numpy()}, {TOKENS: size} if size else {})

    def _check_token_ids(self) -> None:
        """Check those of the caller's token ids that this call would use as an index."""
        names = list(TOKEN_IDS_LOOKED_UP)
        if self._rows * self._beams > 1:
            names.append("pad_token_id")
        if self._beams > 1 or self._option("exponential_decay_length_penalty"):
            names.append("eos_token_id")
        for name in filter(self._is_callers, names):
            check_token_ids(name, self._keywords[name], self._model.config)

    def _check_extra_outputs(self, sequences: int, new: int) -> None:
        """Bound what is kept from every step when scores, hidden states or attention are asked for."""
        config = self._model.config.get_text_config(decoder=True)
        length = self._input_tokens + new
        layers = getattr(config, "num_hidden_layers", 1)
        numbers = {
            **dict.fromkeys(["output_scores", "output_logits"], new * getattr(config, "vocab_size", 0)),
            "output_hidden_states": length * layers * getattr(config, "hidden_size", 0),
            "output_attentions": length**2 * layers * (getattr(config, "num_attention_heads", 0) or 0),
        }
        kept = sum(count for name, count in numbers.items() if self._keywords.get(name) and self._is_callers(name))
        Limit.PREDICTION_BYTES.check(sequences * kept * _FLOAT_BYTES, self._settings)

    def _is_unfinished(self, ids: Any) -> bool:
        end = self._option("eos_token_id")
        ends = [*(end if isinstance(end, list | tuple) else [end]), self._option("pad_token_id")]
        is_forced = self._option("forced_eos_token_id") is not None  # so that the last token says nothing
        return is_forced or any(int(row[-1]) not in ends for row in ids)

    def _is_callers(self, *names: str) -> bool:
        return any(self._keywords.get(name) is not None and self._caller.names(name) for name in names)


@functools.cache
def _options_of(model_class: Any) -> Fields:
    """Those of `generate`, and one kind of model's own, which are switches and names, and load nothing."""
    methods = (getattr(model_class, name, None) for name in ("forward", "prepare_inputs_for_generation"))
    names = {name for method in filter(None, methods) for name in inspect.signature(method).parameters}
    own = dict.fromkeys(names - {"self", "kwargs"}, bool | number(-1000, 1000) | text(100))
    return fields_of(struct(struct(**own), GENERATE))


def _text_input(keywords: dict[str, Any]) -> Any:
    """A call's token ids or their embeddings, or None if it has only pictures or sound."""
    given: Any = keywords.get("inputs")
    if getattr(given, "ndim", 0) == 2 and "int" in str(given.dtype):
        return given
    return next((keywords[name] for name in ("input_ids", "inputs_embeds") if keywords.get(name) is not None), None)


def _shape_of(tensor: Any) -> tuple[int, int]:
    """A tensor's rows and tokens. Anything else counts as one empty row."""
    return (tensor.shape[0], tensor.shape[1]) if len(getattr(tensor, "shape", ())) > 1 else (1, 0)
