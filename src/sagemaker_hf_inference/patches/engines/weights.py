"""Notice any write to a tensor, without reading it at every call.

torch counts writes, but not those through `.data` or NumPy. So each storage is marked copy-on-write. With no second
owner that copies nothing, but torch clears the mark at any writable access, through any alias. Only then is the tensor
read again. One that cannot be marked is read every time, which is slow and still right.
"""

import ctypes
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

_is_marked = getattr(torch._C, "_is_cow_tensor", lambda tensor: False)
# The addresses of the mapped file found last. A model's tensors mostly lie in one, and listing all mappings is slow.
_last_file = range(0)


class Fingerprint:
    """A checksum of one tensor. Models that share the tensor share this too, as there is only one mark to clear."""

    _by_tensor = WeakIdKeyDictionary()

    def __init__(self) -> None:
        self.checksum = 0
        self._marked: Any = None  # an alias of the tensor as it was marked

    @classmethod
    def of(cls, tensor: Any) -> "Fingerprint":
        fingerprint = cls._by_tensor.setdefault(tensor, cls())
        if not fingerprint.is_fresh(tensor):
            fingerprint.refresh(tensor)
        return fingerprint

    def is_fresh(self, tensor: Any) -> bool:
        """Whether the checksum still holds, as the tensor has been neither written nor moved since it was marked."""
        return self._marked is not None and _is_marked(tensor) and tensor.is_set_to(self._marked)

    def refresh(self, tensor: Any) -> None:
        values = tensor.detach().cpu().contiguous()
        layout = zlib.crc32(f"{tensor.shape} {tensor.dtype} {tensor.device}".encode())
        self.checksum = zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr()), layout)
        del values
        self.mark(tensor)

    def mark(self, tensor: Any) -> None:
        self._marked = None
        with suppress(RuntimeError, AttributeError), torch.inference_mode(tensor.is_inference()):
            storage_is_torchs = tensor.untyped_storage().resizable() and not (tensor.is_cpu and tensor.is_shared())
            if storage_is_torchs or _move_to_own_memory(tensor):
                torch._lazy_clone(tensor)
                self._marked = tensor.detach()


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
