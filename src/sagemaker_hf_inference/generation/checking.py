"""Check a generator against the original: it writes a few texts at once, and the original scores each token.

Comparing whole texts would say little, since after one near tie they have nothing more in common.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.generation import as_list
from sagemaker_hf_inference.engines.backends.eager import is_fp32
from sagemaker_hf_inference.engines.base import TOKENS, CompileError, first_line, length_of
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.generation.generators.base import Generator, ResolvedParams, Sequence, start_token_of

_NEAR_TIE = 2e-3  # in log probability
_MAX_EXACT_DRIFT = 1e-2
_MIN_ROUNDED_SHARE, _MAX_ROUNDED_LOSS = 0.8, 0.05
# Prompts and new tokens. A fault in an exact engine shows anywhere; only rounding needs many to be measured.
_EXACT, _ROUNDED = (4, 8), (24, 16)
_MAX_PROMPT_TOKENS = 96


@dataclass(frozen=True)
class TokenAgreement:
    tokens: int
    same: int  # that the original would have picked too, or as good as
    loss: float  # the mean log probability by which a token falls short of the original's own choice
    drift: float  # the largest difference of a log probability

    def holds_for(self, precision: str, *, on_text: bool = True) -> bool:
        """Whether a precision's promise is kept. Made-up sound gives no clear choices, so only its loss counts."""
        if precision == "fp32":
            return self.same == self.tokens and self.drift <= _MAX_EXACT_DRIFT
        return self.loss <= _MAX_ROUNDED_LOSS and (self.same >= _MIN_ROUNDED_SHARE * self.tokens or not on_text)

    @property
    def summary(self) -> str:
        return f"{self.same} of {self.tokens} tokens the same"

    def reason_at(self, precision: str) -> str:
        """Why a generator passed though tokens changed, as a clause to put after the figures. Empty if none did."""
        if self.same == self.tokens:
            return ""
        on_text = f", and on text {_MIN_ROUNDED_SHARE:.0%} of tokens the same"
        return f". {precision} needs a mean loss of at most {_MAX_ROUNDED_LOSS} in log probability{on_text}"

    def __str__(self) -> str:
        return f"{self.summary}, mean loss {self.loss:.2g}, drift {self.drift:.2g}"


def check(generator: Generator, model: Any, samples: Samples | None) -> TokenAgreement:
    """How well a generator keeps the model's choices. One that falls short of its precision is an error."""
    seqs = sequences_for(model, samples, generator.precision, generator.cache_tokens)
    run_all(generator, seqs)
    agreement = compare(model, seqs)
    if not agreement.holds_for(generator.precision, on_text=samples is not None):
        raise CompileError(f"its answers differ from the original's ({agreement})")
    return agreement


def sequences_for(model: Any, samples: Samples | None, precision: str, max_tokens: int) -> list[Sequence]:
    """Greedy sequences with prompts of many lengths. Without `samples`, the model is Whisper."""
    count, new_tokens = _EXACT if precision == "fp32" else _ROUNDED
    params = ResolvedParams(max_new_tokens=new_tokens, eos_token_id=as_list(model.config.eos_token_id))
    if samples is None:
        prompt = [start_token_of(model) or 0, model.generation_config.no_timestamps_token_id]
        return [Sequence(params, prompt, features) for features in _made_up_sounds(model.config, max(count // 8, 1))]
    positions = getattr(model.config, "max_position_embeddings", None) or max_tokens
    longest = min(_MAX_PROMPT_TOKENS, min(positions, max_tokens) - new_tokens)
    rows = sorted((row for row in samples.rows if length_of(row)), key=length_of)
    places = np.unique(np.linspace(0, len(rows) - 1, count).astype(int))
    texts = [rows[place][TOKENS][-longest:] for place in places]
    if model.config.is_encoder_decoder:
        return [Sequence(params, [start_token_of(model) or 0], ids, logprobs=0) for ids in texts]
    return [Sequence(ResolvedParams(max_new_tokens=new_tokens), ids.tolist(), logprobs=0) for ids in texts]


def run_all(generator: Generator, seqs: list[Sequence]) -> None:
    """Run sequences to their end. Raises CompileError if one is refused or fails."""
    if not all(map(generator.accepts, seqs)):
        raise CompileError("it does not take a plain greedy call of this model")
    for seq in seqs:
        generator.add(seq)
    while not all(seq.is_done for seq in seqs):
        generator.step()
    if error := next((seq.error for seq in seqs if seq.error), None):
        raise CompileError(first_line(error))


def compare(model: Any, seqs: list[Sequence]) -> TokenAgreement:
    losses, drifts = [], [0.0]
    for seq in seqs:
        scores = _scores_for(model, seq)
        for row, token in zip(scores, seq.tokens, strict=True):
            losses.append(float(row.max() - row[token.id]))
            if token.logprob is not None:
                drifts.append(abs(token.logprob - float(row[token.id])))
    same = sum(loss <= _NEAR_TIE for loss in losses)
    return TokenAgreement(len(losses), same, float(np.mean(losses)), float(np.max(drifts)))


def _scores_for(model: Any, seq: Sequence) -> Any:
    """The original's log probabilities for each of a sequence's steps, given the sequence's own tokens before it."""
    import torch

    ids = torch.tensor([seq.prompt + seq.token_ids[:-1]], device=model.device)
    inputs = {TOKENS: ids}
    if seq.source is not None:
        inputs = {model.main_input_name: torch.from_numpy(seq.source)[None].to(model.device), "decoder_input_ids": ids}
    with torch.no_grad(), _computing_in_fp32(model):
        return model(**inputs, use_cache=False).logits[0, -len(seq.token_ids) :].float().log_softmax(-1)


@contextmanager
def _computing_in_fp32(model: Any) -> Iterator[None]:
    """On a CPU, widen half weights one layer at a time, as a whole second copy might not fit."""
    narrow: dict[Any, Any] = {}

    def widen(layer: Any, inputs: Any) -> None:
        for weight in layer.parameters(recurse=False):
            narrow[weight], weight.data = weight.data, weight.data.float()

    def restore(layer: Any, inputs: Any, outputs: Any) -> None:
        for weight in layer.parameters(recurse=False):
            weight.data = narrow.pop(weight)

    is_narrow = model.device.type == "cpu" and not is_fp32(model)
    hooks = []
    if is_narrow and not model.config.is_encoder_decoder:
        for layer in model.modules():
            hooks += [layer.register_forward_pre_hook(widen), layer.register_forward_hook(restore, always_call=True)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _made_up_sounds(config: Any, count: int) -> Iterator[Any]:
    """Features with bands that rise, fall and pause, as a voice's do."""
    bands, frames = np.ogrid[: config.num_mel_bins, : 2 * config.max_source_positions]
    for index in range(count):
        harmonics = np.cos(bands / (1.2 + 0.4 * np.sin(frames / (17 + 5 * index))))
        envelope = np.clip(np.sin(frames / (6 + index)) + 0.5, 0, 1) * (frames < 400)
        yield (envelope * (1 + 0.4 * harmonics - bands / config.num_mel_bins / 2) - 0.6).astype(np.float32)
