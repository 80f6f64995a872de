"""torch.cuda's graphs, streams and events, on the CPU.

A graph records the operators that ran, with the addresses that they read and wrote, and a replay runs those and no
Python. So it goes wrong where a real one does: on a value that was read or a branch that was taken during the capture,
on memory that has been freed, and on outputs that another graph of its pool has overwritten.
"""

import contextlib
import inspect
import types
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sagemaker_hf_inference.engines import devices
from sagemaker_hf_inference.engines.backends import eager
from sagemaker_hf_inference.patches.guards import device

aten = torch.ops.aten
WAITS_FOR_DEVICE = (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select)
GIB = 2**30
# A worker installs its checks for good. Outside a test with a GPU, they are to do nothing.
CAN_READ, device._can_read = device._can_read, lambda torch, tensor: False


class Address:
    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def read(self):
        assert self.storage() is not None, "a graph has read memory that was freed"
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class Watching(TorchDispatchMode):
    """Refuses to read a value, and records the rest into a graph if it has one."""

    def __init__(self, graph=None):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in WAITS_FOR_DEVICE:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = operator(*args, **kwargs or {})
        if self.graph:
            self.graph.record(operator, (args, kwargs or {}), result)
        return result


class Graph:
    def __init__(self, gpu):
        self.gpu, self.steps, self.written, self.constants, self.tokens = gpu, [], [], [], 0

    def record(self, operator, given, result):
        outputs = [one for one in tree_leaves(result) if torch.is_tensor(one)]
        read = {one.untyped_storage().data_ptr() for one in tree_leaves(given) if torch.is_tensor(one)}
        made = [one.detach() if one.untyped_storage().data_ptr() not in read else None for one in outputs]
        self.written += [one for one in made if one is not None]
        self.constants += outputs if operator is aten.lift_fresh.default else []
        self.steps.append((operator, tree_map_only(torch.Tensor, Address, given), made))
        if operator is aten.embedding.default:
            self.tokens = max(self.tokens, given[0][1].numel())

    def spoil(self):
        with torch.inference_mode():
            for tensor in self.written:
                if tensor.is_floating_point():
                    tensor.fill_(float("nan"))

    def replay(self):
        gpu = self.gpu
        if gpu.replays:
            gpu.replays[-1].spoil()
        gpu.replays.append(self)
        gpu.clock += self.tokens / gpu.launch_bound_tokens
        with torch.inference_mode():
            for operator, given, made in self.steps:
                args, kwargs = tree_map_only(Address, Address.read, given)
                results = [one for one in tree_leaves(operator(*args, **kwargs)) if torch.is_tensor(one)]
                for target, result in zip(made, results, strict=True):
                    if target is not None:
                        target.copy_(result)


class Event:
    def __init__(self, gpu):
        self.gpu, self.time, self.is_done = gpu, None, False

    def record(self, stream):
        self.time = self.gpu.clock
        self.gpu.events.append(self)

    def query(self):
        return self.is_done

    def synchronize(self):
        self.gpu.finish(self.gpu.events.index(self) + 1)

    def elapsed_time(self, later):
        return later.time - self.time or 1  # an eager pass, which the clock does not see, takes 1


class FakeCuda:
    """Work is done at once, but shows as done only when it has been waited for, or after `finish`."""

    launch_bound_tokens = 256  # a replay of so many takes as long as an eager pass
    memory, count, bytes_per_graph, has_bf16 = 16 * GIB, 1, 0, True

    def __init__(self, monkeypatch):
        self.graphs, self.replays, self.events, self.clock, self.debugging = [], [], [], 0, None
        stream = types.SimpleNamespace(device="cuda")
        fakes = {
            "CUDAGraph": lambda: Graph(self),
            "Event": lambda enable_timing=False: Event(self),
            "Stream": lambda device: stream,
            "current_stream": lambda device: stream,
            "stream": lambda stream: contextlib.nullcontext(),
            "device": lambda device: contextlib.nullcontext(),
            "graph": self._capturing,
            "graph_pool_handle": object,
            "synchronize": lambda device: self.finish(),
            "get_sync_debug_mode": lambda: 2 if self.debugging else 0,
            "set_sync_debug_mode": self._set_debug_mode,
            "mem_get_info": lambda device: (self.memory, self.memory),
            "memory_reserved": lambda device: len(self.graphs) * self.bytes_per_graph,
            "is_bf16_supported": lambda including_emulation: self.has_bf16 or including_emulation,
            "device_count": lambda: self.count,
            "get_device_properties": lambda device: types.SimpleNamespace(total_memory=self.memory),
        }
        monkeypatch.setattr(eager, "is_on_gpu", lambda model: True)
        monkeypatch.setattr(devices, "is_usable", lambda may_fall_back: True)
        monkeypatch.setattr(device, "_can_read", CAN_READ)
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, held_to(getattr(torch.cuda, name), fake))

    def finish(self, count=None):
        for event in self.events[:count]:
            event.is_done = True

    @property
    def is_busy(self):
        return not all(event.is_done for event in self.events)

    @contextlib.contextmanager
    def _capturing(self, graph, pool, stream, capture_error_mode):
        with Watching(graph):
            yield
        graph.spoil()  # a capture computes nothing
        self.graphs.append(graph)

    def _set_debug_mode(self, mode):
        if self.debugging:
            self.debugging.__exit__(None, None, None)
        self.debugging = Watching().__enter__() if mode else None


def held_to(real, fake):
    """`fake`, for only those calls that `real` would take."""
    signature = inspect.signature(real)

    def call(*arguments, **keywords):
        signature.bind(*arguments, **keywords)
        return fake(*arguments, **keywords)

    if not isinstance(real, type):
        return call
    return type(real.__name__, (), {"__new__": lambda _, *given, **named: call(*given, **named)})  # for annotations
