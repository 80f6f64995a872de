"""Tell whether a PyTorch model still computes what it did: the same layers, code and weights, and no hook or mode.

torch counts writes, but not those through `.data` or NumPy. So each storage is marked copy-on-write. With no second
owner that copies nothing, but torch clears the mark at any writable access, through any alias. Only then is the tensor
read again. One that cannot be marked is read every time, which is slow and still right.
"""

import ctypes
import functools
import inspect
import operator
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from sagemaker_hf_inference.engines.stock import OUR_PACKAGE, functions_of, has_foreign_hook, hook_tables, package_of

IN_A_MODE = "the call is under autocast, tracing or another mode of torch's"
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
# Checksumming more than this many bytes, before this many calls in a row, costs more than an engine gains.
_MAX_READ_BYTES, _MAX_READS = 4_000_000, 10
_is_marked = getattr(torch._C, "_is_cow_tensor", lambda tensor: False)
# The addresses of the mapped file found last. A model's tensors mostly lie in one, and listing all mappings is slow.
_last_file = range(0)


class Watch:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooks = hook_tables(model)
        tensors = [*model.parameters(), *model.buffers()]
        fingerprints = map(Fingerprint.of, tensors)
        self._weights = [(tensor, one, one.checksum) for tensor, one in zip(tensors, fingerprints, strict=True)]
        self._tensors, self._costly_reads = tensors, 0
        self._marked: list[Any] = []  # an alias of each, as of the last time at which all were fresh and the same
        self._marks = -1  # how many tensors had been marked by then
        self._code = [(owner, operator.attrgetter("__name__", *names)) for owner, names in functions_of(model) if names]
        self._note_structure()

    def change(self) -> str | None:
        """What is different now, if anything. A change that has been undone is none."""
        if has_foreign_hook(self._hooks):
            return "it has a hook"
        if not self._has_same_structure():
            return "a layer, an adapter or an option has changed"
        if self._costly_reads >= _MAX_READS:
            return "its weights keep being written or exposed to NumPy"
        if self._marks == Fingerprint.marks and _are_fresh(self._tensors, self._marked):
            self._costly_reads = 0
            return None
        marks, read, is_same = Fingerprint.marks, 0, True
        for tensor, fingerprint, checksum in self._weights:
            if not fingerprint.is_fresh(tensor):
                fingerprint.refresh(tensor)
                read += tensor.nbytes
            if not (is_same := fingerprint.checksum == checksum):
                break
        self._costly_reads = self._costly_reads + 1 if read > _MAX_READ_BYTES else 0
        self._marked = [fingerprint.marked for _, fingerprint, _ in self._weights]
        self._marks = marks if is_same and all(one is not None for one in self._marked) else -1
        return None if is_same else "its weights have changed"

    def accept_own_changes(self) -> None:
        """Take the model's state as unchanged after its own forward pass, which may set attributes on it."""
        if not self._has_same_structure():
            self._note_structure()
        for tensor, fingerprint, _ in self._weights:
            if not (tensor.is_cpu or fingerprint.is_fresh(tensor)):  # GPU kernels may ask to write what they only read
                fingerprint.mark(tensor)

    def _note_structure(self) -> None:
        self._modules = list(self._model.modules())
        configs = {id(config): config for one in self._modules if (config := vars(one).get("config")) is not None}
        self._views = [view for module in self._modules for view in _views_of(module)]
        self._views += [getattr(config, "__dict__", {}).values() for config in configs.values()]
        self._values = self._current_values()
        self._addresses = _addresses_in(self._values)

    def _current_values(self) -> tuple[Any, ...]:
        functions = chain.from_iterable(read(owner) for owner, read in self._code)
        return *chain.from_iterable(self._views), *map(type, self._modules), *functions

    def _has_same_structure(self) -> bool:
        if _addresses_in(values := self._current_values()) == self._addresses:
            return True
        # What we put into a part of the model keeps its answers.
        now, then = ([one for one in some if not self._is_substitute(one)] for some in (values, self._values))
        if is_same := len(now) == len(then) and all(map(_is_same, now, then)):
            self._note_structure()  # an equal list has taken an old one's place, and must be watched from now on
        return is_same

    def _is_substitute(self, value: Any) -> bool:
        if not type(value).__module__.startswith(OUR_PACKAGE):
            return False
        model = getattr(getattr(value, "engine", value), "model", None)
        return any(model is one for one in self._modules)


def _addresses_in(values: tuple[Any, ...]) -> bytes:
    """A tuple's pointers. Comparing those is several times quicker than `is`, and as exact while both tuples live."""
    return ctypes.string_at(id(values) + tuple.__basicsize__, len(values) * tuple.__itemsize__)


def _are_fresh(tensors: list[Any], marked: list[Any]) -> bool:
    return all(map(_is_marked, tensors)) and all(map(torch.Tensor.is_set_to, tensors, marked))


def _views_of(module: Any) -> Iterator[Any]:
    """Live views of a module's attributes and of the containers among them, where adapters keep which is active."""
    yield vars(module).values()
    for name, value in vars(module).items():
        if name not in _BOOKKEEPING and isinstance(value, dict | list | set):
            yield value.values() if isinstance(value, dict) else value


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is type(other) is list and len(one) == len(other):
        return all(map(_is_same, one, other))
    if inspect.isfunction(one) and package_of(one) == OUR_PACKAGE:  # our patches keep a model's answers
        return True
    return one is other or (type(one) is type(other) and isinstance(one, int | float | str) and one == other)


class Fingerprint:
    """A checksum of one tensor. Models that share the tensor share this too, as there is only one mark to clear."""

    _by_tensor = WeakIdKeyDictionary()
    marks = 0  # of any tensor. Each may hide a write from a watch that has yet to look

    def __init__(self) -> None:
        self.checksum = 0
        self.marked: Any = None  # an alias of the tensor as it was marked

    @classmethod
    def of(cls, tensor: Any) -> "Fingerprint":
        fingerprint = cls._by_tensor.setdefault(tensor, cls())
        if not fingerprint.is_fresh(tensor):
            fingerprint.refresh(tensor)
        return fingerprint

    def is_fresh(self, tensor: Any) -> bool:
        """Whether the checksum still holds, as the tensor has been neither written nor moved since it was marked."""
        return self.marked is not None and _are_fresh([tensor], [self.marked])

    def refresh(self, tensor: Any) -> None:
        values = tensor.detach().cpu().contiguous()
        layout = zlib.crc32(f"{tensor.shape} {tensor.dtype} {tensor.device}".encode())
        self.checksum = zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr()), layout)
        del values
        self.mark(tensor)

    def mark(self, tensor: Any) -> None:
        self.marked = None
        Fingerprint.marks += 1
        with suppress(RuntimeError, AttributeError), torch.inference_mode(tensor.is_inference()):
            storage_is_torchs = tensor.untyped_storage().resizable() and not (tensor.is_cpu and tensor.is_shared())
            if storage_is_torchs or _move_to_own_memory(tensor):
                torch._lazy_clone(tensor)
                self.marked = tensor.detach()


def own_weights(model: Any) -> None:
    """Move a model's weights out of their file, as watching them would. That must not happen while the model runs."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu:
            Fingerprint().mark(tensor)


def _move_to_own_memory(tensor: Any) -> bool:
    """Copy a tensor out of a mapped file, or memory that NumPy has seen, unless something may still write there."""
    if tensor.is_shared() or _is_borrowed(tensor):
        return False
    old = StorageWeakRef(tensor.untyped_storage())
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    tensor.data = tensor.detach().clone()
    if old.expired():
        return True
    tensor.data = tensor.new_empty(0).set_(torch.UntypedStorage._new_with_weak_ptr(old.cdata), *place)
    return False


def _is_borrowed(tensor: Any) -> bool:
    """Whether the memory is another library's, as after `torch.from_numpy`, and neither torch's own nor a file's."""
    global _last_file
    with suppress(RuntimeError):
        torch._lazy_clone(tensor)
        return False
    address = tensor.data_ptr()
    if address in _last_file and os.path.lexists(f"/proc/self/map_files/{_last_file.start:x}-{_last_file.stop:x}"):
        return False  # the link shows that it is still mapped there
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            start, _, end = line.partition(" ")[0].partition("-")
            if address in (addresses := range(int(start, 16), int(end, 16))):
                if "/" not in line:
                    return True
                _last_file = addresses
                break
    return False


def in_plain_mode() -> bool:
    """Whether torch has no mode on but `no_grad`, `inference_mode` and a default device. None would reach an engine.

    Autocast, tracing, `torch.func` and dispatch modes all work by changing the thread's dispatch keys. So those are
    compared with a new thread's, and a mode of a later release is seen too.
    """
    try:
        function_modes = torch.overrides._get_current_function_mode_stack()
        return (
            _dispatch_keys() in _plain_dispatch_keys()
            and all(type(mode).__module__ == "torch.utils._device" for mode in function_modes)
            and torch.autograd.forward_ad._current_level < 0
            and not (torch.is_grad_enabled() and _has_saved_tensor_hooks())
        )
    except AttributeError:  # in a release that keeps these elsewhere
        return False


def _dispatch_keys() -> tuple[int, int]:
    return torch._C._dispatch_tls_local_include_set().raw_repr(), torch._C._dispatch_tls_local_exclude_set().raw_repr()


@functools.cache
def _plain_dispatch_keys() -> list[tuple[int, int]]:
    with ThreadPoolExecutor(1) as thread:
        return [thread.submit(read).result() for read in (_dispatch_keys, torch.inference_mode()(_dispatch_keys))]


def _has_saved_tensor_hooks() -> bool:
    """As under gradient checkpointing. torch tells it only by refusing to disable them."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
