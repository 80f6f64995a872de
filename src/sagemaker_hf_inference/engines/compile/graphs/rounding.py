"""The ways to round a product's factors to 8 bits, and the error of each on tokens that it was not fitted to.

Transformers have a few channels that are far larger than the rest. Part of that is moved into the weights, as
SmoothQuant (Xiao et al., 2023) describes, and the worst can stay in fp32, as in LLM.int8() (Dettmers et al., 2022).
ONNX Runtime's own quantizer gives all of a batch one scale, so that an answer depends on its batch-mates; here a scale
is static, or each token's own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.core import hardware

Matrix = NDArray[Any]
TINY = 1e-12
_HEADROOM = 1.4  # of a static scale, over the largest value on the samples
_MIN_TOKENS = 200  # to have seen before a scale is static
_LOWEST = {"Gelu": -0.171, "Relu": 0.0}  # that these activations can give
_LEVELS_BELOW_ZERO = 16  # after one of those
_TOKENS_KEPT = 256
_COLUMNS_TRIED = 96
_OUTLIERS = 16  # channels that stay in fp32 for their activations, and as many for their weights
_MAX_ERROR = 0.1  # past this, a product stays in fp32
# From the quickest plan to the finest: an error that will do, or else how many times the least error that a product
# can have; and the share of the products, from the first on, that stay in fp32. It is the first ones because some
# models, such as ModernBERT, tip a token into another state at the slightest error in any layer before a certain one.
_PLANS = ((0.025, 1.5, 0), (0.016, 1.25, 0), (0, 1.1, 0), (0, 1.1, 0.25), (0, 1.1, 0.5), (0, 1.1, 0.75))


class Activations:
    """Of one tensor: the extremes of each channel, and a random choice of whole tokens."""

    def __init__(self) -> None:
        self.low: Any = np.float32(0)
        self.high: Any = np.float32(0)
        self.count = 0
        self.tokens: Any = None
        self._lots, self._random = np.empty(0), np.random.default_rng(0)

    def add(self, values: Matrix) -> None:
        tokens = values.reshape(-1, values.shape[-1])
        self.low, self.high = np.minimum(self.low, tokens.min(axis=0)), np.maximum(self.high, tokens.max(axis=0))
        lots = np.concatenate([self._lots, self._random.random(len(tokens))])
        drawn = np.argsort(lots)[:_TOKENS_KEPT]
        self.tokens = (np.concatenate([self.tokens, tokens]) if self.count else tokens)[drawn]
        self._lots, self.count = lots[drawn], self.count + len(tokens)


@dataclass(frozen=True, eq=False)
class Rounding:
    """Multiply the channels by `gain`, divide each token by its peak if it has its own scale, and round to `step`."""

    gain: Matrix | None  # 0 for the channels that are multiplied in fp32
    step: float
    zero: int  # the level that stands for 0
    least_peak: float | None = None  # None for a static scale
    is_signed: bool = True  # whether a token's peak may be a negative value

    @property
    def outliers(self) -> Matrix:
        return np.empty(0, np.int64) if self.gain is None else np.flatnonzero(self.gain == 0)

    def error(self, tokens: Matrix, weight: Matrix) -> float:
        """The root mean square of the error in a product, as a share of a token's result."""
        exact, peaks = tokens @ weight, 1.0
        values = tokens if self.gain is None else tokens * self.gain
        if self.least_peak is not None:
            peaks = np.maximum((np.abs(values) if self.is_signed else values).max(1, keepdims=True), self.least_peak)
        levels = np.round(values / (peaks * self.step)).clip(-self.zero, 255 - self.zero)
        small, scales = self.round_weight(weight)
        rounded = levels @ small * scales * peaks * self.step + tokens[:, self.outliers] @ weight[self.outliers]
        misses, sizes = np.linalg.norm(rounded - exact, axis=1), np.linalg.norm(exact, axis=1)
        return float(np.sqrt(np.mean((misses / np.maximum(sizes, max(np.median(sizes), TINY))) ** 2)))

    def round_weight(self, weight: Matrix) -> tuple[Matrix, Matrix]:
        """The weight in 8 bits with the gain taken out of it, and each column's scale."""
        weight = weight if self.gain is None else weight / np.where(self.gain, self.gain, np.inf)[:, None]
        largest = np.abs(weight).max(axis=0)
        if not hardware.has_exact_int8():
            # Neighbouring rows are multiplied by up to 255 and added in 16 bits, so their sum must not pass 128.
            largest = np.maximum(largest, np.abs(weight[:-1:2] + weight[1::2]).max(axis=0, initial=0))
        scales = (np.maximum(largest, TINY) / 127).astype(np.float32)
        return np.round(weight / scales).astype(np.int8), scales


Ways = list[tuple[Rounding, float]]  # to round one product, quickest first, each with its error
Plan = list[Rounding | None]  # for each product of a graph; None leaves it in fp32


def measure(weight: Matrix, fitted: Activations, unseen: Activations, producer: str) -> Ways:
    """Fit each way to some activations, and try it on others. `producer` is the kind of node that they come from."""
    rows = np.maximum(_relative(np.sqrt(np.einsum("kn,kn->k", weight, weight))), 0.1)
    weight = np.ascontiguousarray(weight[:, :: max(1, weight.shape[1] // _COLUMNS_TRIED)])
    # Of tokens brought to one size, as the few huge ones, which attention rests on, would else set every gain.
    shapes = fitted.tokens / np.maximum(np.linalg.norm(fitted.tokens, axis=1, keepdims=True), TINY)
    gain = np.sqrt(rows / _reach(np.square(np.square(shapes)).mean(axis=0) ** 0.25))
    is_usual = np.ones_like(gain)
    is_usual[_outliers(fitted.tokens)] = is_usual[_outliers(weight.T)] = 0
    if producer in _LOWEST:  # these have hardly any values below zero, which saves a bit
        levels = 255 - _LEVELS_BELOW_ZERO
        least = max(-_LOWEST[producer] / _LEVELS_BELOW_ZERO * levels, TINY)
        plain = Rounding(None, 1 / levels, _LEVELS_BELOW_ZERO, least, is_signed=False)
        ways = [plain, replace(plain, gain=np.minimum(gain, 1)), replace(plain, gain=is_usual)]
    else:
        ways = [Rounding(one, 1 / 127, 128, TINY) for one in (gain, gain * is_usual)]
    measured = [(way, way.error(unseen.tokens, weight)) for way in ways]
    if producer in _LOWEST or fitted.count + unseen.count < _MIN_TOKENS:  # no static scale holds their rare values
        return measured
    # What a static scale clips shows only on unseen tokens. The one that is used then makes room for those too.
    error = _static(rows, fitted.low, fitted.high).error(unseen.tokens, weight)
    wider = _static(rows, np.minimum(fitted.low, unseen.low), np.maximum(fitted.high, unseen.high))
    return [(wider, max(error, wider.error(unseen.tokens, weight))), *measured]


def plans(products: Sequence[Ways]) -> Iterator[Plan]:
    """Ever slower and finer plans for a graph, no two the same."""
    last = None
    for tolerance, slack, share in _PLANS:
        plan: Plan = [None] * int(share * len(products))
        for ways in products[len(plan) :]:
            allowed = min(max(tolerance, slack * min(error for _, error in ways)), _MAX_ERROR)
            plan.append(next((way for way, error in ways if error <= allowed), None))
        if plan != last:
            yield (last := plan)


def _outliers(vectors: Matrix) -> Matrix:
    """The channels that most often set the scale of a large vector."""
    squares = np.square(vectors)
    shares = np.square(squares) / np.maximum(squares.max(axis=1, keepdims=True), TINY)
    return np.argsort(-shares.sum(axis=0))[: min(_OUTLIERS, vectors.shape[1] // 16)]


def _static(rows: Matrix, low: Matrix, high: Matrix) -> Rounding:
    gain = rows**0.4 / _reach(np.maximum(high, -low)) ** 0.7
    least, most = _HEADROOM * float((low * gain).min()), _HEADROOM * float((high * gain).max())
    step = max(most - least, TINY) / 255
    return Rounding(gain, step, round(-least / step))


def _reach(channels: Matrix) -> Matrix:
    """A channel that was small on the samples counts as an average one, as it may be large on other inputs."""
    return np.maximum(_relative(channels), 1)


def _relative(values: Matrix) -> Matrix:
    return values / max(float(np.median(values)), 1e-6)
