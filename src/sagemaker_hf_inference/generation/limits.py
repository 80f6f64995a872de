"""Check a call of `generate` before any of the work: that it fits the model's context, and what it would cost."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import as_list
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.messages import GenerationUsage
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.backends.eager import is_torch
from sagemaker_hf_inference.engines.base import TOKENS
from sagemaker_hf_inference.engines.discovery import writes_text
from sagemaker_hf_inference.engines.lookups import check_ids, position_table
from sagemaker_hf_inference.generation.generators.stepwise import option_of

WITHOUT_OWN_LIMIT = 8192  # as for T5, whose memory would grow with the square of any length
DEFAULT_NEW_TOKENS = 256  # as in transformers' pipelines

_DEFAULT_LENGTH = 20  # of `generate`, where nothing sets one
_FLOAT_BYTES = 4
_ALWAYS_LOOKED_UP = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id")


@dataclass(frozen=True)
class Context:
    """How many tokens a model reads. Past that it fails, or slowly writes nonsense."""

    tokens: int
    is_hard: bool  # the model has a table of that many positions, so it cannot even try to go on

    def check(self, length: int, option: str = "") -> None:
        if length > self.tokens:
            raise self.too_long(f"The text has {length} tokens", option)

    def too_long(self, finding: str, option: str = "") -> InferenceError:
        """The error for a text that does not fit. `option` is what the request could set to get an answer as it is."""
        setting = "" if self.is_hard else " SAGEMAKER_HF_MAX_SEQUENCE_LENGTH sets the limit."
        advice = f"Shorten the text, or set {option}." if option else "Shorten the text."
        return InferenceError(f"{finding}; the model reads {self.tokens} tokens. {advice}{setting}")


def _max_tokens_option(new_tokens: int) -> str:
    """How a request asks for so many tokens at most, for the advice in an error."""
    return f'"max_new_tokens": {new_tokens} ("max_tokens" in OpenAI\'s form)' if new_tokens > 0 else ""


def prompt_context(model: Any, settings: Settings) -> Context:
    """The context that the prompt must fit: the encoder's, if there is one."""
    if not (config := model.config).is_encoder_decoder:
        return answer_context(model, settings)
    return _context(model, getattr(config, "encoder", None) or config, "max_encoder_position_embeddings", settings)


def compiled_context(model: Any) -> Context:
    """The context of a decoder that was compiled for Neuron."""
    return Context(min(model.neuron_config.sequence_length, model.neuron_config.max_context_length), is_hard=True)


def answer_context(model: Any, settings: Settings) -> Context:
    """The context that the answer must fit, with the prompt if there is no encoder."""
    if hasattr(getattr(model, "neuron_config", None), "max_context_length"):
        return compiled_context(model)
    return _context(model, model.config.get_text_config(decoder=True), "max_decoder_position_embeddings", settings)


def _context(model: Any, config: Any, own_name: str, settings: Settings) -> Context:
    asked = settings.max_sequence_length
    positions = max(getattr(config, own_name, None) or getattr(config, "max_position_embeddings", None) or 0, 0)
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    is_rotary = bool(rope) or hasattr(config, "rope_theta")
    if positions and not is_rotary and (not asked or (asked >= positions and _has_fixed_table(model))):
        return Context(positions, is_hard=True)
    # Scaling stretches the trained positions, and only some configurations have that multiplied in.
    if rope.get("original_max_position_embeddings") in (None, positions):
        positions = int(positions * (rope.get("factor") or 1))
    return Context(asked or positions or WITHOUT_OWN_LIMIT, is_hard=False)


def _has_fixed_table(model: Any) -> bool:
    return not is_torch(model) or position_table(model) is not None


class CheckedCall:
    """One call of `generate`, which is checked, charged to its request's budget, and metered."""

    def __init__(self, model: Any, kwargs: dict[str, Any], budget: Budget, is_callers: Callable[[str], bool]) -> None:
        """`is_callers` says whether an argument's name came from the request, and not from a script."""
        self._model, self._budget, self._names = model, budget, is_callers
        self.kwargs = without_callers_cache(kwargs, is_callers)
        if isinstance(watermark := kwargs.get("watermarking_config"), dict):  # only version 5 converts it
            self.kwargs["watermarking_config"] = sys.modules["transformers"].WatermarkingConfig(**watermark)
        self._beams = max(self._option("num_beams") or 1, self._option("num_return_sequences") or 1)
        self._rows, self._input_tokens = shape_of(text_input(kwargs))
        self._decoder_prompt = self._input_tokens  # the tokens that the new ones follow
        if model.config.is_encoder_decoder:
            self._decoder_prompt = shape_of(kwargs.get("decoder_input_ids"))[1] or 1
        self.usage = GenerationUsage(self._rows * self._input_tokens, has_sampled=bool(self._option("do_sample")))
        self.output: Any = None

    @contextmanager
    def running(self, request_usage: GenerationUsage, *, fills_context: bool) -> Iterator[None]:
        """Within this, call `generate` with `kwargs` and set `output`. The tokens count even if that fails."""
        max_length = self._option("max_length") or _DEFAULT_LENGTH
        asked = self._option("max_new_tokens") or max(max_length - self._decoder_prompt, 1)
        count, settings = self._rows * self._beams, self._budget.settings
        Limit.BEAMS.check(self._beams, settings)
        Limit.GENERATED_TOKENS.check(count * asked, settings)
        self._check_prompt()
        self._check_token_ids()
        context = answer_context(self._model, settings)
        allowed = min(asked, self._room(context, asked))
        if self._beams > 1:
            Limit.BEAM_TOKENS.check(self._beams * (self._input_tokens + allowed), settings)
        self._check_extra_outputs(count, allowed)
        self._budget.spend(Limit.TOKENS, self._rows * self._input_tokens)
        self._budget.spend(Limit.SEQUENCES, count)
        self._budget.spend(Limit.GENERATED_TOKENS, count * allowed)
        self.kwargs |= {"max_new_tokens": allowed} if allowed < asked else {}
        try:
            yield
            ids = getattr(self.output, "sequences", self.output)
            rows, width = shape_of(ids)
            has_only_vectors = self.kwargs.get("inputs_embeds") is not None and self.kwargs.get("input_ids") is None
            repeated = 0 if has_only_vectors and not self._model.config.is_encoder_decoder else self._decoder_prompt
            new_tokens = min(allowed, max(width - repeated, 0))
            self.usage.new_tokens = self.usage.new_tokens or rows * new_tokens  # where no generator has seen them
        finally:
            request_usage.add(self.usage)
        self._budget.spend(Limit.GENERATED_TOKENS, count * (new_tokens - allowed))
        if new_tokens == allowed < asked and not fills_context and self._is_unfinished(ids):
            raise context.too_long(
                f"The text has {self._input_tokens} tokens, and its answer did not end within {allowed} more",
                _max_tokens_option(allowed),
            )

    def _option(self, name: str) -> Any:
        return option_of(self._model, self.kwargs, name)

    def _is_callers(self, *names: str) -> bool:
        return any(self.kwargs.get(name) is not None and self._names(name) for name in names)

    def _room(self, context: Context, asked: int) -> int:
        """The most new tokens that fit. More may be asked for, as an answer often ends sooner."""
        prompt_context(self._model, self._budget.settings).check(self._input_tokens)
        room = context.tokens + 1 - self._decoder_prompt  # the last token is never read
        least = self._option("min_new_tokens") or (self._option("min_length") or 0) - self._decoder_prompt
        is_hopeless = context.is_hard and asked > context.tokens
        if room < max(1, min(least, asked)) or (is_hopeless and self._is_callers("max_new_tokens", "max_length")):
            option = _max_tokens_option(room) if least <= room else ""
            raise context.too_long(f"The text has {self._input_tokens} tokens, and {asked} more are asked for", option)
        return room

    def _check_prompt(self) -> None:
        """Refuse a token that the model lacks now, before it can fail a batch. Others' own classes may have a use."""
        model = self._model
        ids: Any = self.kwargs.get(TOKENS, self.kwargs.get("inputs"))
        is_text = writes_text(model) and model.main_input_name == TOKENS and hasattr(ids, "cpu")
        if is_text and type(model).__module__.startswith("transformers."):
            size = getattr(model.get_input_embeddings(), "num_embeddings", None)
            check_ids({TOKENS: ids.cpu().numpy()}, {TOKENS: size} if size else {})

    def _check_token_ids(self) -> None:
        """Check those of the caller's token ids that this call would use as an index."""
        names = list(_ALWAYS_LOOKED_UP)
        if self._rows * self._beams > 1:
            names.append("pad_token_id")
        if self._beams > 1 or self._option("exponential_decay_length_penalty"):
            names.append("eos_token_id")
        check_token_ids(self.kwargs, self._model.config, list(filter(self._is_callers, names)))

    def _check_extra_outputs(self, count: int, new: int) -> None:
        """Bound what is kept from every step when scores, hidden states or attention are asked for."""
        config = self._model.config.get_text_config(decoder=True)
        length = self._input_tokens + new
        layers = getattr(config, "num_hidden_layers", 1)
        numbers = {
            **dict.fromkeys(["output_scores", "output_logits"], new * getattr(config, "vocab_size", 0)),
            "output_hidden_states": length * layers * getattr(config, "hidden_size", 0),
            "output_attentions": length**2 * layers * (getattr(config, "num_attention_heads", 0) or 0),
        }
        kept = sum(size for name, size in numbers.items() if self.kwargs.get(name) and self._is_callers(name))
        Limit.PREDICTION_BYTES.check(count * kept * _FLOAT_BYTES, self._budget.settings)

    def _is_unfinished(self, ids: Any) -> bool:
        last_ids = [*as_list(self._option("eos_token_id")), self._option("pad_token_id")]
        is_forced = self._option("forced_eos_token_id") is not None  # so that the last token says nothing
        return is_forced or any(int(row[-1]) not in last_ids for row in ids)


def check_token_ids(options: dict[str, Any], config: Any, names: Sequence[str] = _ALWAYS_LOOKED_UP) -> None:
    """Refuse ids that the model would look up and not find, which on CUDA ends the worker."""
    for name in names:
        size = getattr(config.get_text_config(decoder=True), "vocab_size", None)
        if size and any(isinstance(one, int) and not 0 <= one < size for one in as_list(options.get(name))):
            raise InferenceError(f'The parameter "{name}" must be a token id from 0 to {size - 1}.')


def without_callers_cache(kwargs: dict[str, Any], is_callers: Callable[[str], bool]) -> dict[str, Any]:
    """These change no answer, and a static cache takes all its memory at once and is compiled for each length."""
    names = ("cache_implementation", "prefill_chunk_size")
    return {name: value for name, value in kwargs.items() if not (name in names and is_callers(name))}


def text_input(kwargs: dict[str, Any]) -> Any:
    """A call's token ids or their embeddings, or None if it has only pictures or sound."""
    given: Any = kwargs.get("inputs")
    if getattr(given, "ndim", 0) == 2 and "int" in str(given.dtype):
        return given
    return next((kwargs[name] for name in ("input_ids", "inputs_embeds") if kwargs.get(name) is not None), None)


def shape_of(tensor: Any) -> tuple[int, int]:
    """A tensor's rows and tokens. Anything else counts as one empty row."""
    return (tensor.shape[0], tensor.shape[1]) if len(getattr(tensor, "shape", ())) > 1 else (1, 0)
