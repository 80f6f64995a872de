"""Rewrite a graph's products with weights to 8 bits, in operators that ONNX Runtime and OpenVINO both run in int8."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sagemaker_hf_inference.engines.backends.onnx import OnnxRuntimeSession, Session
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.compile.graphs.builder import CONTRIB, WEIGHTS
from sagemaker_hf_inference.engines.compile.graphs.rounding import Activations, Matrix, Plan, Rounding, Ways, measure

_NARROWEST = 64  # a head with a few labels costs nothing, and is where rounding would show most
_LAST_AXIS = np.array([-1])
Run = Callable[[Session], object]  # runs typical inputs through a session


def measure_products(graph: Path, threads: int, fit: Run, trial: Run) -> list[Ways]:
    """The ways to round each product. Scales are set by the inputs of `fit`, and tried on those of `trial`."""
    fitted, unseen = _watch(graph, threads, [fit, trial])
    found = onnx.load(graph, load_external_data=False).graph
    producers = {name: node.op_type for node in found.node for name in node.output}
    return [
        measure(weight, fitted[node.input[0]], unseen[node.input[0]], producers.get(node.input[0], ""))
        for node, weight in _with_weights(found, graph.parent)
    ]


def quantize(source: Path, target: Path, plan: Plan) -> None:
    """Write the graph at `source` to `target`, in an empty folder, with its products rounded as planned."""
    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    biases = _biases(graph)
    rewritten: dict[str, list[Any]] = {}
    added: list[Any] = []
    for (node, weight), way in zip(_with_weights(graph, source.parent), plan, strict=True):
        if way:
            add, bias = biases.get(node.output[0], (node, ""))
            product = _IntegerProduct(add.output[0])
            product.write(node.input[0], weight, bias, way)
            rewritten |= {add.output[0]: [], node.output[0]: product.nodes}
            added += product.constants

    nodes = [one for node in graph.node for one in rewritten.get(node.output[0], [node])]
    read = {name for node in nodes for name in _inputs_of(node)}
    tensors = [*(tensor for tensor in graph.initializer if tensor.name in read), *added]
    opsets = {one.domain: one for one in (helper.make_opsetid(CONTRIB, 1), *model.opset_import)}
    quantized = helper.make_model(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors),
        opset_imports=list(opsets.values()),
        ir_version=model.ir_version,
        functions=model.functions,
    )
    onnx.load_external_data_for_model(quantized, str(source.parent))
    onnx.save(quantized, target, save_as_external_data=True, location=WEIGHTS, size_threshold=2**15)


def _with_weights(graph: Any, folder: Path) -> Iterator[tuple[Any, Matrix]]:
    """Each product with its weight. They are read from copies, which are freed, as a tensor keeps what it has read."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in _products(graph):
        yield node, numpy_helper.to_array(copy(constants[node.input[1]]), str(folder))


def _watch(path: Path, threads: int, runs: Sequence[Run]) -> list[dict[str, Activations]]:
    """For each run, the values that each product's input takes."""
    model = onnx.load(path, load_external_data=False)
    known = {value.name for value in model.graph.output}
    watched = {node.input[0] for node in _products(model.graph)}
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in watched - known)
    onnx.save(model, path.with_name("watched.onnx"))
    seen: list[dict[str, Activations]] = []

    class Watching(OnnxRuntimeSession):
        def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
            results = super().run(inputs, list({*outputs, *watched}))
            for name in watched:
                seen[-1][name].add(results[name])
            return {name: results[name] for name in outputs}

    session = Watching(path.with_name("watched.onnx"), "fp32", threads)
    for run in runs:
        seen.append(defaultdict(Activations))
        run(session)
    return seen


class _IntegerProduct:
    """The nodes that take the place of one product and its bias."""

    def __init__(self, result: str) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._result = result

    def write(self, value: str, weight: Matrix, bias: str, way: Rounding) -> None:
        smoothed = value if way.gain is None else self._op("Mul", value, way.gain.astype(np.float32))
        if way.least_peak is None:
            result = self._multiply(smoothed, weight, bias, way)
        else:
            peaks = [self._op("ReduceMax", smoothed, _LAST_AXIS)]
            if way.is_signed:
                peaks.append(self._op("Neg", self._op("ReduceMin", smoothed, _LAST_AXIS)))
            peak = self._op("Max", *peaks, np.float32(way.least_peak))
            result = self._op("Mul", self._multiply(self._op("Div", smoothed, peak), weight, "", way), peak)
            result = self._op("Add", result, bias) if bias else result
        if len(way.outliers):
            outliers = self._op("Gather", value, way.outliers, axis=-1)
            self._op("Add", result, self._op("MatMul", outliers, weight[way.outliers]))
        self.nodes[-1].output[0] = self._result

    def _multiply(self, value: str, weight: Matrix, bias: str, way: Rounding) -> str:
        step, zero, (small, scales) = np.float32(way.step), np.uint8(way.zero), way.round_weight(weight)
        factors = self._op("QuantizeLinear", value, step, zero), small, step, scales
        return self._op("MatMulIntegerToFloat", *factors, zero, "", bias, domain=CONTRIB)

    def _op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input that is not a tensor's name is a constant."""
        name = f"{self._result}_q{len(self.nodes)}"
        names = [one if isinstance(one, str) else f"{name}_{place}" for place, one in enumerate(inputs)]
        self.constants += [
            numpy_helper.from_array(np.asarray(one), own)
            for one, own in zip(inputs, names, strict=True)
            if one is not own
        ]
        self.nodes.append(helper.make_node(kind, names, [name], **attributes))
        return name


def _products(graph: Any) -> list[Any]:
    wide = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 2 and tensor.dims[1] >= _NARROWEST}
    return [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in wide]


def _biases(graph: Any) -> dict[str, tuple[Any, str]]:
    """For each tensor whose only use is to have a constant vector added: that node, and the vector's name."""
    vectors = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 1 and tensor.dims[0] >= _NARROWEST}
    readers: dict[str, list[Any]] = defaultdict(list, {value.name: [None] for value in graph.output})
    for node in graph.node:
        for name in _inputs_of(node):
            readers[name].append(node)
    only_readers = {name: nodes[0] for name, nodes in readers.items() if len(nodes) == 1}
    adds = {name: node for name, node in only_readers.items() if node and node.op_type == "Add"}
    return {name: (add, other) for name, add in adds.items() for other in add.input if other in vectors - {name}}


def _inputs_of(node: Any) -> list[str]:
    inner = [name for attribute in node.attribute for child in attribute.g.node for name in _inputs_of(child)]
    return [*node.input, *inner]
