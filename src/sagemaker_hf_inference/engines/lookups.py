"""What a model can look up: token ids, token types and positions.

Past the end of a table a CPU raises, OpenVINO gives zeros, and a GPU fails an assertion that ends the whole process.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from sagemaker_hf_inference.core.errors import InputError
from sagemaker_hf_inference.engines.base import TOKENS, Arrays

_POSITION_TABLES = ("position_embeddings", "embed_positions", "wpe", "positions_embed", "pos_encoding")
_TYPES = "token_type_ids"
_ADVICE = {
    TOKENS: "If the tokenizer has added tokens, save the model after resize_token_embeddings, or leave those out.",
    _TYPES: "This model takes fewer texts in an input than its tokenizer does. Send one text, not a pair.",
}


@dataclass(frozen=True)
class PositionTable:
    positions: int
    ids: range  # what a call may give as `position_ids`
    pad_id: int | None = None  # a token that takes no position, as in RoBERTa


_tables: WeakKeyDictionary[Any, PositionTable | None] = WeakKeyDictionary()


class LookupRefusedError(InputError, IndexError):
    """An index that the model has no row for. A script can catch it as the IndexError that a CPU gives."""


def table_sizes(config: Any) -> dict[str, int]:
    """How many values each input of a text model may take. Without a table for types, GPT-2 uses the tokens'."""
    if getattr(config, "sub_configs", None) or not (vocabulary := getattr(config, "vocab_size", None)):
        return {}  # a model for several media replaces some ids before it looks them up
    return {TOKENS: vocabulary, _TYPES: getattr(config, "type_vocab_size", None) or vocabulary}


def check_ids(inputs: Arrays, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if name in inputs and inputs[name].size and not 0 <= inputs[name].min() <= inputs[name].max() < size:
            worst = inputs[name].max() if inputs[name].max() >= size else inputs[name].min()
            raise LookupRefusedError(
                f"The input's {name} has {worst}, and the model knows 0 to {size - 1}. {_ADVICE[name]}"
            )


def position_table(model: Any) -> PositionTable | None:
    """A PyTorch model's largest fixed table of positions. None if it computes them, or grows its table."""
    if model not in _tables:
        parts = (getattr(module, name, None) for module in model.modules() for name in _POSITION_TABLES)
        is_used = getattr(model.config, "position_embedding_type", None) not in ("rotary", "rope", "alibi")
        tables = filter(None, map(_as_table, parts)) if is_used else ()
        _tables[model] = max(tables, key=lambda table: table.positions, default=None)
    return _tables[model]


def _as_table(part: Any) -> PositionTable | None:
    import torch

    if isinstance(part, torch.Tensor):
        return PositionTable(len(part), range(len(part))) if part.ndim == 2 else None
    if not isinstance(part, torch.nn.Embedding) or hasattr(part, "make_weight"):
        return None
    rows, offset = part.num_embeddings, getattr(part, "offset", 0)
    first = offset if part.padding_idx is None else part.padding_idx + 1
    return PositionTable(rows - first, range(-offset, rows - offset), part.padding_idx)
