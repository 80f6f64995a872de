"""Read a call of a model's `forward` as an engine's batch, if all its arguments are ones that an engine honours."""

import inspect
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sagemaker_hf_inference.engines.backends.eager import placed
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Signature, default_input
from sagemaker_hf_inference.engines.discovery import has_decoder

# With these values the arguments ask for nothing beyond the usual outputs.
_DEFAULT_KEYWORDS = dict.fromkeys(
    ("use_cache", "output_attentions", "output_hidden_states", "interpolate_pos_encoding"), False
)
_MASK, _TYPES = "attention_mask", "token_type_ids"
_INDEX_TYPES = (torch.int64, torch.int32)
_NO_END = 2**63
_FEW_VALUES = 256  # which Python goes through sooner than NumPy starts to


class CallReader:
    def __init__(self, model: Any, signature: Signature, *, in_script: bool) -> None:
        self._config, self._signature = model.config, signature
        self.device, self.dtype = placed(model).device, placed(model).dtype
        self._names = list(inspect.signature(model.forward).parameters)
        # Token types that are left out are zeros only in a model with a table of them. GPT-2 adds nothing then.
        self._required = set(signature.inputs) - {_MASK, _TYPES if hasattr(self._config, "type_vocab_size") else None}
        self._ignores_types = _TYPES not in (*self._names, *signature.inputs)  # tokenizers give them even so
        self._reads_padding = self._config.model_type.startswith("siglip") and signature.batching != "any"
        self._may_return_cache = in_script and has_decoder(model)  # which no engine gives, and only a script reads

    def read(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Arrays, bool] | None:
        """A copy of the inputs, and whether outputs are wanted by name. Any other call is the original's to judge."""
        config = self._config
        given = dict(zip(self._names, arguments, strict=False)) | keywords
        if len(given) < len(arguments) + len(keywords) or config.output_attentions or config.output_hidden_states:
            return None
        if self._may_return_cache and given.get("use_cache") is not False and getattr(config, "use_cache", False):
            return None
        given = {name: one for name, one in given.items() if one is not None and one is not _DEFAULT_KEYWORDS.get(name)}
        by_name = bool(given.pop("return_dict", config.return_dict))
        if self._ignores_types:
            given.pop(_TYPES, None)
        if not self._required <= given.keys() <= set(self._signature.inputs):
            return None
        if not all(map(self._is_plain_tensor, given.values())):
            return None
        batch = self._tokens(given) if TOKENS in given else self._pictures(given)
        return None if batch is None else (batch, by_name)

    def _is_plain_tensor(self, value: Any) -> bool:
        return type(value) is torch.Tensor and value.device == self.device and not value.requires_grad

    def _pictures(self, given: dict[str, Any]) -> Arrays | None:
        for name, value in given.items():
            if not (value.is_floating_point() and value.shape[1:] == self._signature.shapes[name] and len(value)):
                return None
        return {name: np.array(value.float().numpy(force=True)) for name, value in given.items()}

    def _tokens(self, given: dict[str, Any]) -> Arrays | None:
        if any(value.dtype not in _INDEX_TYPES and name != _MASK for name, value in given.items()):
            return None
        if (mask := given.get(_MASK)) is not None and mask.is_floating_point() and (mask != mask.round()).any():
            return None
        batch = {name: _as_integers(value) for name, value in given.items()}
        ids, config = batch[TOKENS], self._config
        if ids.ndim != 2 or not ids.size or any(values.shape != ids.shape for values in batch.values()):
            return None
        positions = getattr(config, "max_position_embeddings", None) or 0
        ends = {TOKENS: config.vocab_size, _MASK: 2, _TYPES: getattr(config, "type_vocab_size", 0) or _NO_END}
        if 0 < positions < ids.shape[1] or not all(_lie_below(batch[name], ends.get(name, _NO_END)) for name in batch):
            return None
        batch |= {name: default_input(name, ids) for name in self._signature.inputs if name not in batch}
        if mask is None:  # some models then make one from the padding
            return batch if self._reads_padding or not (ids == getattr(config, "pad_token_id", None)).any() else None
        return batch if is_full(batch[_MASK]) or batch[_MASK].any(axis=1).all() else None


def is_full(mask: NDArray[Any]) -> bool:
    return bool(np.count_nonzero(mask) == mask.size)  # which is far quicker than `all` for a short text


def unpadded_lengths(batch: Arrays, signature: Signature) -> NDArray[Any] | None:
    """Each row's length without the padding at its end, if there is any, and leaving it out changes no other token."""
    if _MASK not in batch or signature.batching != "any" or is_full(batch[_MASK][:, -1]):
        return None
    # By the token too, since some heads look for their token without regard to the mask.
    is_text = (batch[_MASK] != 0) | (batch[TOKENS] != signature.pad_id)
    return is_text.shape[1] - is_text[:, ::-1].argmax(axis=1)


def _as_integers(tensor: Any) -> NDArray[Any]:
    return np.array(
        tensor.numpy() if tensor.is_cpu and tensor.dtype is torch.int64 else tensor.long().numpy(force=True)
    )


def _lie_below(values: NDArray[Any], end: int) -> bool:
    if values.size > _FEW_VALUES:
        return bool(values.min() >= 0 and values.max() < end)
    few = values.ravel().tolist()
    return bool(min(few) >= 0 and max(few) < end)
