"""A PyTorch model's forward pass, replayed from CUDA graphs of a few shapes.

A small encoder on a GPU spends most of its time waiting for Python to launch its kernels. A graph launches them all at
once. A batch is padded to the smallest shape that holds it, and one that fits none runs eagerly.
"""

import logging
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sagemaker_hf_inference.core.errors import is_out_of_memory
from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.engines.backends.eager import TorchEngine, download
from sagemaker_hf_inference.engines.base import (
    TOKENS,
    Arrays,
    CompileError,
    Engine,
    Pending,
    Signature,
    first_line,
    split,
    stack,
)
from sagemaker_hf_inference.engines.batching import Shape, pad_to, shape_of, trim_to
from sagemaker_hf_inference.engines.checking.agreement import check, compare
from sagemaker_hf_inference.engines.lookups import check_ids, position_table, table_sizes
from sagemaker_hf_inference.engines.options import EngineOptions

logger = logging.getLogger(__name__)

_ROWS = (1, 2, 4, 8, 16, 32, 64)
_TOKENS = (32, 64, 128, 256, 512)
_MAX_TOKENS = 8192  # in all rows
_MAX_BYTES, _SHARE_OF_FREE = 1024 * MIB, 0.1
_TIMINGS = 3


class Graph(NamedTuple):
    inputs: dict[str, Any]  # the tensors that a replay reads
    replay: Callable[[], None]
    outputs: dict[str, Any]  # which any graph of the same memory pool may overwrite
    held: list[Any]  # what else it reads: a graph has only addresses, and a model may drop a cache of its own


class CudaGraphEngine(Engine):
    name = "cuda-graphs"
    on_accelerator = is_asynchronous = takes_any_shape = True

    def __init__(self, model: Any, eager: TorchEngine, graphs: dict[Shape, Graph], *, may_move: bool) -> None:
        """`graphs` go from the smallest to the largest. `may_move` says whether a script can reach the weights."""
        self.signature, self.precision, self.graphs = eager.signature, eager.precision, graphs
        self._eager = eager
        self._device = model.device
        self._table_sizes = table_sizes(model.config)
        self._weights = [(one, one.detach()) for one in (*model.parameters(), *model.buffers())] if may_move else []
        self._stream: Any = None  # of the last replay

    def run(self, batch: Arrays) -> Arrays:
        return self._start(batch).result()

    def start_rows(self, rows: Sequence[Arrays]) -> Pending[list[Arrays]]:
        return self._start(stack(rows, self.signature)).then(partial(split, rows=rows, signature=self.signature))

    def _start(self, batch: Arrays) -> Pending[Arrays]:
        import torch

        if (shape := self._shape_for(batch)) is None:
            return self._eager.start(batch)
        check_ids(batch, self._table_sizes)  # nothing can be checked inside a graph
        graph, stream = self.graphs[shape], torch.cuda.current_stream(self._device)
        if self._stream is not None and stream != self._stream:  # a script may have streams of its own
            stream.wait_stream(self._stream)
        self._stream = stream
        with torch.inference_mode():
            for name, values in pad_to(batch, shape, self.signature).items():  # queued, without waiting
                source, target = torch.from_numpy(values), graph.inputs[name]
                target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
            graph.replay()
            return download(trim_to(graph.outputs, shape_of(batch), self.signature), self._device)

    def _shape_for(self, batch: Arrays) -> Shape | None:
        """The smallest captured shape that holds a batch. Drops all graphs once a script has moved the weights."""
        if self.graphs and not all(weight.is_set_to(alias) for weight, alias in self._weights):
            logger.warning("The script has moved the model's weights, so it runs without CUDA graphs from now on")
            self.name, self.graphs, self._weights = self._eager.name, {}, []
        if any(batch[name].shape[1:] != shape for name, shape in self.signature.shapes.items()):
            return None
        rows, tokens = shape_of(batch)
        return next((shape for shape in self.graphs if rows <= shape[0] and tokens <= shape[1]), None)

    def __str__(self) -> str:
        return f"{super().__str__()}, {len(self.graphs)} shapes"


def graph_engine(model: Any, signature: Signature, samples: Sequence[Arrays], options: EngineOptions) -> Engine:
    """The model on CUDA graphs. Raises CompileError if it cannot be captured, or if they give other answers."""
    import torch

    if torch.is_autocast_enabled(model.device.type):
        raise CompileError("autocast is on, whose copies of the weights do not last")
    can_pad_tokens = signature.batching == "any" and "attention_mask" in signature.inputs
    if signature.batching == "none" or (TOKENS in signature.inputs and not can_pad_tokens):
        raise CompileError("padding would change its answers")
    eager = TorchEngine(model, signature, model.forward)  # as it is now: the engine is about to take its place
    try:
        engine = CudaGraphEngine(model, eager, _graphs(model, eager, samples, options), may_move=options.in_script)
        _check(engine, eager, samples)
    except Exception as error:
        raise CompileError(first_line(error)) from None
    return engine


def _graphs(model: Any, eager: TorchEngine, samples: Sequence[Arrays], options: EngineOptions) -> dict[Shape, Graph]:
    """Capture graphs from the smallest shape up, while there is memory and a replay beats the quickest eager pass.

    Past that, the GPU is the slower side, and would only lose time on a graph's padding.
    """
    import torch

    device, graphs = model.device, dict[Shape, Graph]()
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
    allowed = min(_MAX_BYTES, _SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0])
    before = torch.cuda.memory_reserved(device)
    for shape in _shapes(model, eager.signature):
        batch = stack(_rows_for(samples, shape[0], [shape[1]]), eager.signature)
        try:
            inputs = {name: torch.from_numpy(values).to(device, copy=True) for name, values in batch.items()}
            with options.as_if_traced():
                graph = capture(eager.outputs_for, inputs, pool, stream)
        except Exception as error:
            if graphs and is_out_of_memory(error):
                break
            raise
        if not graphs:
            eager_ms = _milliseconds_of(partial(eager.outputs_for, inputs), device)
        elif _milliseconds_of(graph.replay, device) > eager_ms:
            break
        graphs[shape] = graph
        if 2 * (torch.cuda.memory_reserved(device) - before) > allowed:  # the next shape may be twice as large
            break
    return graphs


def capture(forward: Callable[[Any], dict[str, Any]], inputs: dict[str, Any], pool: Any, stream: Any) -> Graph:
    """Capture one graph. Those of one `pool` share their working memory, and so must run one after another."""
    import torch

    torch.cuda.synchronize(stream.device)
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        forward(inputs)  # a warm-up, which loads kernels and fills the model's caches
        # A capture that fails can leave CUDA unusable, so a second warm-up finds what would fail it.
        with _raising_on_sync():
            held = _tensors_read_by(partial(forward, inputs))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            outputs = forward(inputs)
    return Graph(inputs, graph.replay, outputs, held)


def _shapes(model: Any, signature: Signature) -> list[Shape]:
    if TOKENS not in signature.inputs:
        return [(rows, 0) for rows in _ROWS]
    table = position_table(model)
    longest = table.positions if table else getattr(model.config, "max_position_embeddings", None) or _TOKENS[-1]
    shapes = {(rows, min(tokens, longest)) for rows in _ROWS for tokens in _TOKENS if rows * tokens <= _MAX_TOKENS}
    return sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape[1]))


def _rows_for(samples: Sequence[Arrays], count: int, lengths: Sequence[int]) -> list[Arrays]:
    """`count` of the samples, repeated or cut to each of the lengths in turn."""
    rows = [samples[index % len(samples)] for index in range(count)]
    if TOKENS not in rows[0]:
        return rows
    return [
        {name: np.resize(values, lengths[index % len(lengths)]) for name, values in row.items()}
        for index, row in enumerate(rows)
    ]


def _check(engine: CudaGraphEngine, eager: TorchEngine, samples: Sequence[Arrays]) -> None:
    """Try each graph on other rows than it was captured on, with padding, and then the samples as they are."""
    widths = sorted({tokens for _, tokens in engine.graphs})
    for count, tokens in engine.graphs:
        shortest = max((width for width in widths if width < tokens), default=tokens // 2) + 1
        rows = _rows_for(samples[::-1], count, [shortest, max(shortest // 3, 1)])
        if not (agreement := compare(eager.run_rows(rows), engine.run_rows(rows))).holds_for(engine.precision):
            raise CompileError(f"its answers differ from the original's for {count} rows ({agreement})")
    check(engine, eager, samples)


def _milliseconds_of(work: Callable[[], object], device: Any) -> float:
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


@contextmanager
def _raising_on_sync() -> Iterator[None]:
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
