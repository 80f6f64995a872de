"""Running a graph that takes the texts of a batch end to end, with no padding."""

import copy
from collections.abc import Container, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from sagemaker_hf_inference.core.errors import InputError
from sagemaker_hf_inference.engines.backends.onnx import Session
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, Signature, default_input

MASKED = np.float32(-1e9)  # added to the attention score of a position that must not be seen
# An adaptable graph has two inputs for each linear layer, named by its path, and a switch for each product's layers.
DOWN, UP, SWITCH, HEAD_INPUT = ".down", ".up", "adapts ", "head_input"
_FULLY_MASKED = np.float32(-1e30)  # so large that adding any score to it changes nothing
_MIN_FUSED_TOKENS = 192  # below this, the scores stay in the cache anyway, and plain attention copies less
_MAX_KEPT_TOKENS = 64  # up to this, making the indices anew would be a few percent of a small model's call


class Packing(msgspec.Struct):
    """What is needed to make a packed graph's inputs. It is stored with the graph."""

    heads: int
    first_position: int = 0
    unnumbered_id: int | None = None  # a token that takes no position, as padding does in RoBERTa
    picked_id: int | None = None  # a classifier reads the last such token; without one, the first token
    decoder_start_id: int | None = None
    computes_padding: bool = True  # as far as the graph's writer knows
    head: list[
        tuple[str, str]
    ] = []  # of an adaptable graph: the path of each layer after `HEAD_INPUT`, and its activation


class PackedEngine(Engine):
    """A graph that takes the texts of a batch end to end, and indices that tell attention where each one lies."""

    skips_padding = True

    def __init__(self, session: Session, signature: Signature, packing: Packing) -> None:
        self.name, self.precision, self.signature = session.name, session.precision, signature
        self._session, self.packing = session, packing
        self.switches = {name: name.split()[1:] for name in session.inputs if name.startswith(SWITCH)}
        unused = {name: np.zeros((1, 1, 1, 1), np.float32) for name in session.inputs if name.endswith((DOWN, UP))}
        self._for_adapters: Arrays = unused | dict.fromkeys(self.switches, np.array(False))
        self._reads_ids = {packing.unnumbered_id, packing.picked_id, packing.decoder_start_id} != {None}
        self._feeds: dict[int, Arrays] = {}  # for one short text with nothing masked, by its length

    def with_inputs(self, for_adapters: Arrays, *, gives_head_input: bool) -> "PackedEngine":
        """The same engine, with some adapters' matrices and switches."""
        twin, signature = copy.copy(self), self.signature
        twin._for_adapters = self._for_adapters | for_adapters
        if gives_head_input:
            is_per_token = any(name.endswith("logits") for name in signature.per_token)
            per_token = [*signature.per_token, *[HEAD_INPUT] * is_per_token]
            twin.signature = replace(signature, outputs=[*signature.outputs, HEAD_INPUT], per_token=per_token)
        return twin

    def run(self, batch: Arrays) -> Arrays:
        texts, longest = batch[TOKENS].shape
        outputs = self._run({name: values.reshape(-1) for name, values in batch.items()}, np.full(texts, longest))
        return {
            name: values.reshape(texts, longest, *values.shape[1:]) if name in self.signature.per_token else values
            for name, values in outputs.items()
        }

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        lengths = np.array([len(row[TOKENS]) for row in rows])
        tokens = {
            name: np.concatenate([row[name] if name in row else default_input(name, row[TOKENS]) for row in rows])
            for name in self.signature.inputs
        }
        outputs = self._run(tokens, lengths)
        ends = np.cumsum(lengths).tolist()
        return [
            {
                name: values[start:end] if name in self.signature.per_token else values[index]
                for name, values in outputs.items()
            }
            for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        ]

    def _run(self, tokens: Arrays, lengths: NDArray[Any]) -> Arrays:
        count, mask = len(tokens[TOKENS]), tokens.get("attention_mask")
        if len(lengths) > 1 or count > _MAX_KEPT_TOKENS or self._reads_ids or (mask is not None and not mask.all()):
            feed = _feed(tokens, lengths, self.packing, self._session.inputs)
        else:
            if count not in self._feeds:
                blank = {TOKENS: np.zeros(count, np.int64)}
                self._feeds[count] = _feed(blank, lengths, self.packing, self._session.inputs)
            feed = self._feeds[count] | tokens
        feed |= self._for_adapters
        return self._session.run({name: feed[name] for name in self._session.inputs}, self.signature.outputs)


def _feed(tokens: Arrays, lengths: NDArray[Any], packing: Packing, wanted: Container[str]) -> Arrays:
    """The inputs that a packed graph may take. `PackedGraph` says what the indices and masks are."""
    ids = tokens[TOKENS]
    longest = int(lengths.max())
    starts = np.cumsum(lengths) - lengths
    columns = np.arange(longest)
    is_real = columns < lengths[:, None]
    text, place = np.nonzero(is_real)
    spread = np.where(is_real, starts[:, None] + columns, starts[:, None])
    is_seen = is_real & (tokens["attention_mask"][spread] != 0) if "attention_mask" in tokens else is_real
    feed = {
        "token_type_ids": np.zeros_like(ids),
        **tokens,
        "position_ids": place + packing.first_position,
        "spread": spread[:, None, :],
        "collect": (text[:, None] * packing.heads + np.arange(packing.heads)) * longest + place[:, None],
        "mask": _bias(is_seen)[:, None, None, :],
        "picked": starts,
        "columns": columns,
        "places": text * longest + place,
        "is_fused": np.array(longest >= _MIN_FUSED_TOKENS and is_seen.all()),
    }
    if "pair_mask" in wanted:
        # DeBERTa also hides a padded query from its keys, which makes it the mean of its whole row, padding included.
        is_pair = is_seen[:, :, None] & is_seen[:, None, :]
        masked = np.where(is_real, _FULLY_MASKED, _FULLY_MASKED + _FULLY_MASKED)
        feed["pair_mask"] = np.where(is_pair, np.float32(0), masked[:, None, :])[:, None]
        feed["kept"] = is_seen[text, place, None].astype(np.float32)
    if packing.unnumbered_id is not None:
        is_numbered = ids != packing.unnumbered_id
        counts = np.cumsum(is_numbered[spread], axis=1)[text, place]
        feed["position_ids"] = counts * is_numbered + packing.unnumbered_id
    if packing.picked_id is not None:
        last = np.where(is_real & (ids[spread] == packing.picked_id), columns, -1).max(axis=1)
        if last.min() < 0:
            raise InputError("Each text must end in the end-of-sequence token. Leave add_special_tokens on.")
        feed["picked"], feed["picked_mask"] = starts + last, _bias(columns <= last[:, None])[:, None, None, :]
    if packing.decoder_start_id is not None:
        feed["decoder_input_ids"] = np.where(place == 0, packing.decoder_start_id, np.roll(ids, 1))
        feed["causal_mask"] = _bias(columns <= columns[:, None])
    return feed


def _bias(is_seen: NDArray[Any]) -> NDArray[Any]:
    return np.where(is_seen, np.float32(0), MASKED)
