"""A model's output whose padded positions are computed only if the script looks at them.

A script that pads to `max_length` gets a vector for every padded position, and nearly always multiplies those by zero
or picks the first token. Such uses are answered without them. Any other use fills them in first.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

_READ_METADATA = {
    *("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad", "grad_fn"),
    *("size", "dim", "numel", "__len__", "is_floating_point"),
}
_READ_SECOND_SHAPE = {"expand_as", "type_as"}
_PICK = {"__getitem__", "gather", "select", "index_select", "narrow"}
_MULTIPLY = {"mul", "__mul__", "__rmul__", "multiply"}
_OFTEN_NO_OPS = {"to", "cpu", "float", "contiguous"}


class UnpaddedTensor(torch.Tensor):
    """A tensor that fills in its padding when that is read. It has no storage, so no read can bypass its two hooks."""

    @staticmethod
    def __new__(cls: Any, values: Any, *_: Any) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=values.device)

    def __init__(self, values: Any, is_padding: Any, compute_all: Callable[[], Any], filled: Any = None) -> None:
        """`values` has zeros where `is_padding`, which has an axis of rows and one of tokens."""
        self._known, self._is_padding, self._compute_all = values, is_padding, compute_all
        self._is_unknown = is_padding.reshape(*is_padding.shape, *[1] * (values.ndim - 2))
        self._filled = filled or threading.Event()  # shared with those that are detached from it, as the storage is

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__":  # a property, such as `shape`
            name = function.__self__.__name__
        lazy = [one for one in _within([args, kwargs]) if not one._filled.is_set()]
        if len(lazy) == 1 and "out" not in kwargs:
            (one,) = lazy
            if name == "detach":
                return cls(one._known.detach(), one._is_padding, one._compute_all, one._filled)
            if name in _OFTEN_NO_OPS and _call(function, args, kwargs) is one._known:
                return one
            if one._ignores_padding(name, function, args, kwargs):
                return _call(function, args, kwargs)
        for one in list(_within([args, kwargs])):
            if type(one) is cls:  # it may be there twice
                one._become_plain()
        return _call(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for one in _within([args, kwargs]):
            one._fill()
        return _call(function, args, kwargs or {})

    def _ignores_padding(self, name: str, function: Any, args: Any, kwargs: Any) -> bool:
        """Whether an operation gives the same, whatever stands at the padded positions."""
        is_first, is_second = (len(args) > index and args[index] is self for index in (0, 1))
        if (name in _READ_METADATA and is_first) or (name in _READ_SECOND_SHAPE and is_second):
            return True
        if name in _PICK and is_first:
            return not function(self._is_unknown.expand_as(self._known), *args[1:], **kwargs).any()
        if len(args) < 2 or not (is_first or is_second):
            return False
        other = args[1] if is_first else args[0]
        if type(other) is not torch.Tensor or other.requires_grad:
            return False
        if name in _MULTIPLY:
            return not (self._is_unknown & (other != 0)).any()
        return name == "masked_fill" and is_first and not (self._is_unknown & (other == 0)).any()

    def _fill(self) -> None:
        if not self._filled.is_set():
            # In place, since views of the known part may be about.
            with torch.inference_mode(self._known.is_inference()):
                self._known.copy_(torch.where(self._is_unknown, self._compute_all(), self._known))
            self._filled.set()

    def _become_plain(self) -> None:
        """Turn into an ordinary tensor, since autograd does not look through a wrapper once that wants gradients."""
        self._fill()
        with suppress(RuntimeError), torch._C.DisableTorchFunctionSubclass():  # torch refuses while C++ holds it
            torch.utils.swap_tensors(self, self._known.detach())


def _within(value: Any) -> Iterator[UnpaddedTensor]:
    if isinstance(value, UnpaddedTensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _within(part)


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*map(_unwrapped, args), **{name: _unwrapped(value) for name, value in kwargs.items()})


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(True for _ in _within(value)):
        return (list if isinstance(value, list) else tuple)(map(_unwrapped, value))
    return value._known if isinstance(value, UnpaddedTensor) else value
