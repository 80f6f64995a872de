"""An engine maps named arrays to named arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]  # a batch, or one row of it without the batch axis
TOKENS = "input_ids"
TOKENS_IN_A_PICTURE = 200  # what a picture counts for in a budget of tokens
Value = TypeVar("Value")
Converted = TypeVar("Converted")


class Signature(msgspec.Struct):
    """What an engine takes and gives. It is stored with a compiled engine."""

    inputs: list[str]
    outputs: list[str]
    per_token: list[str] = []  # the outputs that have an axis of tokens
    shapes: dict[str, tuple[int, ...]] = {}  # of a row, for the inputs that are not tokens
    pad_id: int = 0
    # Which rows can share a batch without changing one another's answers.
    batching: Literal["any", "equal", "none"] = "any"
    output_class: str = ""  # "module:name" of what the model's own forward returns
    is_complete: bool = True  # whether `outputs` are all that it returns, but for a decoder's cache
    computes_padding: bool = True  # whether outputs at padded positions are the original's too


@dataclass(frozen=True)
class Pending(Generic[Value]):
    """A result that a device is still computing."""

    is_done: Callable[[], bool]
    result: Callable[[], Value]  # waits for it

    @staticmethod
    def done(value: Converted) -> "Pending[Converted]":
        return Pending(lambda: True, lambda: value)

    def then(self, convert: Callable[[Value], Converted]) -> "Pending[Converted]":
        return Pending(self.is_done, lambda: convert(self.result()))


class Engine(ABC):
    name: str
    precision: str
    signature: Signature
    skips_padding = False
    on_accelerator = False
    is_asynchronous = False
    takes_any_shape = False  # of a picture, as the model itself would
    max_rows: int | None = None  # limits of an engine with fixed shapes
    max_tokens: int | None = None

    @abstractmethod
    def run(self, batch: Arrays) -> Arrays:
        """What the model's forward pass gives for a padded batch, at padded positions too."""

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        """The outputs for each row, as if it had run alone."""
        return split(self.run(stack(rows, self.signature)), rows, self.signature)

    def run_each(self, rows: Sequence[Arrays]) -> list[Arrays]:
        """The outputs for each row, from a forward pass of its own."""
        return [self.run_rows([row])[0] for row in rows]

    def start_rows(self, rows: Sequence[Arrays]) -> Pending[list[Arrays]]:
        """Like `run_rows`, but an asynchronous engine returns while its device is still at work."""
        return Pending.done(self.run_rows(rows))

    def imitate(self, inner: "Engine") -> None:
        """Take on the traits of the engine that this one wraps."""
        self.name, self.precision, self.signature = inner.name, inner.precision, inner.signature
        self.skips_padding, self.on_accelerator = inner.skips_padding, inner.on_accelerator
        self.is_asynchronous, self.takes_any_shape = inner.is_asynchronous, inner.takes_any_shape
        self.max_rows, self.max_tokens = inner.max_rows, inner.max_tokens

    def tokens_in(self, row: Arrays) -> int:
        """What a row costs."""
        return length_of(row) if TOKENS in row else TOKENS_IN_A_PICTURE

    def can_join(self, first: Arrays, row: Arrays) -> bool:
        """Whether two rows keep their answers in one batch."""
        if TOKENS in row and self.signature.batching == "any":
            return True
        return all(values.shape == first[name].shape for name, values in row.items())

    def __str__(self) -> str:
        return f"{self.name}, {self.precision}" + (", without padding" if self.skips_padding else "")


def signature_for(inputs: list[str], outputs: list[str], config: Any) -> Signature:
    return Signature(inputs, outputs, pad_id=getattr(config, "pad_token_id", None) or 0)


def length_of(row: Arrays) -> int:
    return len(row[TOKENS]) if TOKENS in row else 1


def stack(rows: Sequence[Arrays], signature: Signature) -> Arrays:
    """Rows as one batch, padded on the right."""
    longest = max(map(length_of, rows))
    batch = {}
    for name in signature.inputs:
        values = [row[name] if name in row else default_input(name, row[TOKENS]) for row in rows]
        if TOKENS not in rows[0]:
            batch[name] = np.stack(values)
            continue
        batch[name] = np.full((len(rows), longest), signature.pad_id if name == TOKENS else 0, values[0].dtype)
        for index, value in enumerate(values):
            batch[name][index, : len(value)] = value
    return batch


def split(outputs: Arrays, rows: Sequence[Arrays], signature: Signature) -> list[Arrays]:
    """A batch's outputs for each of its rows, without the padding."""
    return [
        {
            name: values[index, : length_of(row)] if name in signature.per_token else values[index]
            for name, values in outputs.items()
        }
        for index, row in enumerate(rows)
    ]


def default_input(name: str, input_ids: NDArray[Any]) -> NDArray[Any]:
    """What transformers' models assume for a mask or token types that were left out."""
    return np.ones_like(input_ids) if name == "attention_mask" else np.zeros_like(input_ids)


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    """Over the last axis."""
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


class CompileError(Exception):
    """An engine could not be made, or failed its check. The message is a clause, for the caller's own sentence."""


def first_line(error: BaseException) -> str:
    """An error in one short line, with its type unless it is a CompileError."""
    line = str(error).strip().partition("\n")[0][:300]
    return line if isinstance(error, CompileError) else f"{type(error).__name__}: {line}"


class UnusualModelError(Exception):
    """The model does not take the usual inputs, or gives no named outputs, so that only its own pipeline can run it."""
