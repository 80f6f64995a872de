"""What one request may cost. Each limit is a setting, and a refusal names it."""

from collections.abc import Mapping
from dataclasses import fields
from enum import Enum

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings

_VARIABLES = {setting.name: next(iter(setting.metadata["variables"])) for setting in fields(Settings)}
_DEFAULTS = Settings()


class Limit(Enum):
    """The field of `Settings` that holds each limit, and what it counts."""

    BODY_BYTES = "max_request_bytes", "bytes"
    VALUES = "max_values", "JSON values or CSV cells"
    FORM_FIELDS = "max_form_fields", "form fields"
    INPUTS = "max_inputs", "inputs, counting each row, label and window"
    TEXT_LENGTH = "max_text_length", "characters in a text that must be read whole"
    TOKENS = "max_tokens", "tokens to read"
    PIXELS = "max_image_pixels", "pixels"
    AUDIO_SECONDS = "max_audio_seconds", "seconds of audio"
    BEAMS = "max_beams", "beams or answers for one input"
    BEAM_TOKENS = "max_beam_tokens", "tokens in all the beams of one input"
    SEQUENCES = "max_sequences", "sequences to generate, counting each beam"
    GENERATED_TOKENS = "max_generated_tokens", "tokens to generate, counting each beam"
    GENERATED_PIXELS = "max_generated_pixels", "pixels to generate"
    ANSWER_BYTES = "max_response_bytes", "bytes in its answer"
    RESIZED_PIXELS = "max_image_pixels", "pixels once its images are resized for the model"
    PREDICTION_BYTES = "max_response_bytes", "bytes in its prediction"

    def of(self, settings: Settings) -> float:
        """The limit's value."""
        name = self.value[0]
        # These two bound only memory, on the way. One who lowers the setting means what goes in or comes out.
        if self in (Limit.RESIZED_PIXELS, Limit.PREDICTION_BYTES):
            return max(getattr(settings, name), getattr(_DEFAULTS, name))
        return getattr(settings, name)

    def check(self, amount: float, settings: Settings) -> None:
        """Refuse a request that has more than the limit allows."""
        if amount > self.of(settings):
            raise self.refusal(settings)

    def refusal(self, settings: Settings) -> InferenceError:
        name, unit = self.value
        return InferenceError(
            f"The request has more than {self.of(settings):.12g} {unit}. "
            f"Ask for less at a time, or raise {_VARIABLES[name]}.",
            413,
        )


class Budget:
    """The sums for one request, over all its records and inputs. Spending past a limit refuses the request."""

    def __init__(self, settings: Settings, parts: int = 1) -> None:
        """`parts` is the number of requests like this one that a protocol has made of one call."""
        self.settings = settings
        self.spent: dict[str, float] = {}  # by the limit's name, as it travels to the front
        # Set by whoever knows how the answer will be written.
        self.answer_limit, self.bytes_per_number = Limit.PREDICTION_BYTES, 8
        self._parts = parts

    def spend(self, limit: Limit, amount: float) -> None:
        self.spent[limit.name] = total = self.spent.get(limit.name, 0) + amount
        # All parts have the same parameters, so the first shows how much the whole call would generate.
        is_shared = limit in (Limit.SEQUENCES, Limit.GENERATED_TOKENS, Limit.GENERATED_PIXELS)
        if total * (self._parts if is_shared else 1) > limit.of(self.settings):
            raise limit.refusal(self.settings)

    def spend_answer(self, *, numbers: float = 0, characters: float = 0) -> None:
        """Spend the least that an answer with these in it will take, so that one too large is never computed."""
        self.spend(self.answer_limit, numbers * self.bytes_per_number + characters)

    def share_of(self, limit: Limit) -> float:
        """What is left of a limit for this one of a call's parts."""
        return max(limit.of(self.settings) // self._parts - self.spent.get(limit.name, 0), 1)

    def add(self, spent: Mapping[str, float]) -> None:
        """Spend what another budget has."""
        for name, amount in spent.items():
            self.spend(Limit[name], amount)

    @property
    def used_share(self) -> float:
        """From 0 to 1, of the limit that is nearest to being reached."""
        return max((amount / Limit[name].of(self.settings) for name, amount in self.spent.items()), default=0)


def require_width(dimensions: int | None, width: int) -> None:
    """Refuse a request for a wider embedding than the model's."""
    if dimensions and dimensions > width:
        raise InferenceError(f'"dimensions" must be at most {width}, which the model gives.')
