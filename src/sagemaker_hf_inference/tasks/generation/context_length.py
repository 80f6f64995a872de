"""How many tokens a generating model reads. Past that it fails, or slowly writes nonsense, so it is checked first."""

from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.backends.eager import is_torch
from sagemaker_hf_inference.engines.lookups import position_table

WITHOUT_OWN_LIMIT = 8192  # as for T5, whose memory would grow with the square of any length
DEFAULT_NEW_TOKENS = 256  # as in transformers' pipelines


@dataclass(frozen=True)
class Context:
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


def max_tokens_option(new_tokens: int) -> str:
    """How a request asks for so many tokens at most, for the advice in an error."""
    return f'"max_new_tokens": {new_tokens} ("max_tokens" in OpenAI\'s form)' if new_tokens > 0 else ""


def of_prompt(model: Any, settings: Settings) -> Context:
    """The context that the prompt must fit: the encoder's, if there is one."""
    if not (config := model.config).is_encoder_decoder:
        return of_decoder(model, settings)
    return _context(model, getattr(config, "encoder", None) or config, "max_encoder_position_embeddings", settings)


def of_compiled(model: Any) -> Context:
    """The context of a decoder that was compiled for Neuron."""
    return Context(min(model.neuron_config.sequence_length, model.neuron_config.max_context_length), is_hard=True)


def of_decoder(model: Any, settings: Settings) -> Context:
    """The context that the answer must fit, with the prompt if there is no encoder."""
    if hasattr(getattr(model, "neuron_config", None), "max_context_length"):
        return of_compiled(model)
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
