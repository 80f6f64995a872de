"""Rewrite a graph's products with weights to 8 bits.

ONNX Runtime's own quantizer gives all activations of a batch one scale, so that an answer depends on its batch-mates.
Here a product's input has a static scale where its tokens are all of a size, which takes the fewest passes over memory,
and otherwise one for each token. Transformers also have a few channels that are far larger than the rest; half of that
is moved into the weights, as SmoothQuant (Xiao et al., 2023) describes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.engines.backends.onnx import OnnxRuntimeSession, Session
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.compile.graphs.builder import WEIGHTS

_NARROWEST = 64  # a head with a few labels costs nothing, and is where rounding would show most
_CONTRIB = "com.microsoft"
_HEADROOM = 1.4  # of a static scale, over the largest value on the samples
_MIN_TOKENS = 200  # to have seen before a scale is static
_MAX_COARSENESS = 3.5  # of a static scale, against a typical token's own
_LOWEST = {"Gelu": -0.171, "Relu": 0.0}  # that these activations can give
_LEVELS_BELOW_ZERO = 16  # after one of those
_MAX_UNSMOOTHED_ERROR = 1.5  # against that with smoothing
_MAX_SKEW = 250  # past this, one value of a token would round all its others to zero, so the product stays in fp32
_TOKENS_KEPT = 48  # of each batch
_TINY = 1e-12
_LAST_AXIS = np.array([-1])


class Activations:
    """Of one tensor: the extremes of each channel, and some whole tokens."""

    def __init__(self) -> None:
        self.low: Any = np.float32(0)
        self.high: Any = np.float32(0)
        self.count = 0
        self._tokens: list[NDArray[Any]] = []

    def add(self, values: NDArray[Any]) -> None:
        tokens = values.reshape(-1, values.shape[-1])
        self.low, self.high = np.minimum(self.low, tokens.min(axis=0)), np.maximum(self.high, tokens.max(axis=0))
        self.count += len(tokens)
        self._tokens.append(tokens[np.random.default_rng(0).permutation(len(tokens))[:_TOKENS_KEPT]])

    @property
    def tokens(self) -> NDArray[Any]:
        return np.concatenate(self._tokens)

    @property
    def skew(self) -> float:
        """The largest value of all, against a typical token's largest."""
        return float(max(self.high.max(), -self.low.min()) / max(np.median(np.abs(self.tokens).max(axis=1)), _TINY))


def quantize(path: Path, threads: int, run_samples: Callable[[Session], object], *, static_scales: bool) -> None:
    """Rewrite a graph's products in int8. `run_samples` runs typical inputs through the session that it is given."""
    seen = _calibrate(path, threads, run_samples)
    model = onnx.load(path)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    producers = {name: node.op_type for node in graph.node for name in node.output}
    biases = _biases(graph)
    products = {node.output[0] for node in _products(graph) if seen[node.input[0]].skew <= _MAX_SKEW}
    absorbed = {add.output[0] for result, (add, _) in biases.items() if result in products}
    nodes: list[Any] = []
    added: list[Any] = []
    for node in graph.node:
        if (result := node.output[0]) in products:
            add, bias = biases.get(result, (node, ""))
            product = _IntegerProduct(node.input[0], bias, add.output[0])
            weight = numpy_helper.to_array(constants[node.input[1]])
            product.write(weight, seen[node.input[0]], producers.get(node.input[0], ""), static_scales)
            product.nodes[-1].output[0] = add.output[0]
            nodes += product.nodes
            added += product.constants
        elif result not in absorbed:
            nodes.append(node)

    read = {name for node in nodes for name in _inputs_of(node)}
    tensors = [*(tensor for tensor in graph.initializer if tensor.name in read), *added]
    quantized = helper.make_model(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors),
        opset_imports=[*model.opset_import, helper.make_opsetid(_CONTRIB, 1)],
        ir_version=model.ir_version,
        functions=model.functions,
    )
    for file in path.parent.iterdir():
        file.unlink()
    onnx.save(quantized, path, save_as_external_data=True, location=WEIGHTS, size_threshold=2**15)


def _calibrate(path: Path, threads: int, run_samples: Callable[[Session], object]) -> dict[str, Activations]:
    """The values that each product's input takes on the samples."""
    model = onnx.load(path, load_external_data=False)
    known = {value.name for value in model.graph.output}
    seen = {node.input[0]: Activations() for node in _products(model.graph)}
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in seen if name not in known)
    onnx.save(model, path.with_name("watched.onnx"))

    class Watching(OnnxRuntimeSession):
        def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
            results = super().run(inputs, list({*outputs, *seen}))
            for name, activations in seen.items():
                activations.add(results[name])
            return {name: results[name] for name in outputs}

    run_samples(Watching(path.with_name("watched.onnx"), "fp32", threads))
    return seen


class _IntegerProduct:
    """The nodes that take the place of one product and its bias."""

    def __init__(self, value: str, bias: str, result: str) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._value, self._bias, self._result = value, bias, result

    def write(self, weight: NDArray[Any], seen: Activations, producer: str, static_scale: bool) -> None:
        """Take the quickest way that rounds the `seen` values well enough. `producer` is the kind of node before."""
        # A channel that was small on the samples counts as an average one, as it may be large on other inputs.
        reach = np.maximum(_relative(np.maximum(seen.high, -seen.low)), 1)
        gain = np.sqrt(np.maximum(_relative(np.abs(weight).max(axis=1)), 0.1) / reach).astype(np.float32)
        tokens = seen.tokens
        smoothed = weight / gain[:, None]
        own_steps = np.abs(tokens * gain).max(axis=1) / 127
        low, high = _HEADROOM * (seen.low * gain).min(), _HEADROOM * (seen.high * gain).max()
        step = max(high - low, _TINY) / 255
        is_even = seen.count >= _MIN_TOKENS and step <= _MAX_COARSENESS * np.median(own_steps)

        if producer in _LOWEST:
            # These have rare values that no static scale could hold, but hardly any below zero, which saves a bit.
            levels = 255 - _LEVELS_BELOW_ZERO
            least = max(-_LOWEST[producer] / _LEVELS_BELOW_ZERO * levels, _TINY)
            steps = np.maximum(tokens.max(axis=1), least) / levels
            is_even = False
            if _error(steps, weight) <= _MAX_UNSMOOTHED_ERROR * _error(own_steps, smoothed):
                largest = self._op("Max", self._op("ReduceMax", self._value, _LAST_AXIS), np.float32(least))
                self._by_token(self._value, largest, weight, 1 / levels, _LEVELS_BELOW_ZERO)
                return
        value = self._op("Mul", self._value, gain)
        if is_even and static_scale:
            self._multiply(value, smoothed, step, round(-low / step), self._bias)
            return
        highest, lowest = (self._op(kind, value, _LAST_AXIS) for kind in ("ReduceMax", "ReduceMin"))
        largest = self._op("Max", highest, self._op("Neg", lowest), np.float32(_TINY))
        self._by_token(value, largest, smoothed, 1 / 127, 128)

    def _by_token(self, value: str, largest: str, weight: NDArray[Any], step: float, zero: int) -> None:
        """Scale each token down by its `largest` value, multiply, and scale back."""
        result = self._op("Mul", self._multiply(self._op("Div", value, largest), weight, step, zero, ""), largest)
        if self._bias:
            self._op("Add", result, self._bias)

    def _multiply(self, value: str, weight: NDArray[Any], step: float, zero: int, bias: str) -> str:
        scale = np.maximum(np.abs(weight).max(axis=0), _TINY) / (127 if hardware.has_exact_int8() else 63)
        small = self._op("QuantizeLinear", value, np.float32(step), np.uint8(zero))
        factors = small, np.round(weight / scale).astype(np.int8), np.float32(step), scale.astype(np.float32)
        return self._op("MatMulIntegerToFloat", *factors, np.uint8(zero), "", bias, domain=_CONTRIB)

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


def _error(steps: NDArray[Any], weight: NDArray[Any]) -> float:
    """How much of the tokens' rounding reaches a product's result, up to a constant."""
    return float(np.sqrt(np.mean(steps**2)) * np.linalg.norm(weight))


def _relative(values: NDArray[Any]) -> NDArray[Any]:
    return values / max(float(np.median(values)), 1e-6)


def _inputs_of(node: Any) -> list[str]:
    inner = [name for attribute in node.attribute for child in attribute.g.node for name in _inputs_of(child)]
    return [*node.input, *inner]
