"""The calls that only a GPU takes: copies that do not wait, timing, and the capture of a CUDA graph."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.engines.base import Arrays, Pending

_MAX_PINNED_BYTES = 64 * MIB  # for one output; torch keeps pinned memory for good
_TIMINGS = 3


def is_on_gpu(model: Any) -> bool:
    return bool(model.device.type == "cuda")


def upload(values: NDArray[Any], target: Any) -> None:
    """Copy an array into a tensor, after the work that is already queued, and without waiting for that."""
    import torch

    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def download(tensors: Mapping[str, Any], device: Any) -> Pending[Arrays]:
    """Queue the copy of outputs to the host. Work that is queued later may overwrite them."""
    import torch

    copies = {}
    for name, tensor in tensors.items():
        tensor = tensor.float().contiguous()
        is_pinned = tensor.is_cuda and tensor.nbytes <= _MAX_PINNED_BYTES
        copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned)
        copies[name].copy_(tensor, non_blocking=is_pinned)
    copied = torch.cuda.Event()
    copied.record(torch.cuda.current_stream(device))

    def result() -> Arrays:
        copied.synchronize()
        return {
            name: one.numpy().copy() if one.nbytes <= _MAX_PINNED_BYTES else one.numpy() for name, one in copies.items()
        }

    return Pending(copied.query, result)


def milliseconds_of(work: Callable[[], object], device: Any) -> float:
    """The least time that work takes on the device, with any gaps in which it waits for the host."""
    import torch

    stream = torch.cuda.current_stream(device)
    times = []
    for _ in range(_TIMINGS):
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        began.record(stream)
        work()
        ended.record(stream)
        ended.synchronize()
        times.append(began.elapsed_time(ended))
    return min(times)


@dataclass(frozen=True)
class Capture:
    replay: Callable[[], None]
    outputs: dict[str, Any]  # which any graph of the same recorder may overwrite
    held: list[Any]  # what else it reads: a graph has only addresses, and a model may drop a cache of its own


class Recorder:
    """Captures graphs that share their working memory, and so must run one after another."""

    def __init__(self, device: Any) -> None:
        import torch

        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def capture(self, forward: Callable[[], dict[str, Any]]) -> Capture:
        import torch

        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), _as_if_traced():
            forward()  # which loads kernels, and fills the model's caches
            # A capture that fails can leave CUDA unusable, so what would fail it is found in a rehearsal.
            with _refusing_to_wait():
                held = _tensors_read_by(forward)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                outputs = forward()
        return Capture(graph.replay, outputs, held)


@contextmanager
def _as_if_traced() -> Iterator[None]:
    """Have transformers leave out its shortcuts that look at a mask's values, as it does for a trace."""
    import torch

    is_tracing = torch.jit.is_tracing
    torch.jit.is_tracing = lambda: True
    try:
        yield
    finally:
        torch.jit.is_tracing = is_tracing


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raise wherever the host would wait for the device, as it does to read a value."""
    import torch

    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _tensors_read_by(work: Callable[[], object]) -> list[Any]:
    """Aliases of the tensors that some work uses and that outlive it."""
    import torch

    seen: list[Any] = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            for given in (*args, *(kwargs or {}).values()):
                parts = given if isinstance(given, list | tuple) else [given]
                seen.extend(weakref.ref(part) for part in parts if isinstance(part, torch.Tensor))
            return function(*args, **kwargs or {})

    with Watching():
        work()
    alive = {id(tensor): tensor for reference in seen if (tensor := reference()) is not None}
    return [tensor.detach() for tensor in alive.values()]
