"""Rewrite a graph's products with weights to 8 bits.

ONNX Runtime's own quantizer gives all activations of a batch one scale. Here each token has its own, which changes
fewer labels and keeps an answer from depending on its batch-mates. Transformers also have a few channels that are
far louder than the rest; half of that is moved into the weights, as SmoothQuant (Xiao et al., 2023) describes.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from sagemaker_hf_inference import hardware
from sagemaker_hf_inference.engines.backends.onnx import OnnxRuntimeSession
from sagemaker_hf_inference.engines.backends.sessions import Session
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.compile.graphs.builder import WEIGHTS

_NARROWEST = 64  # a head with a few labels costs nothing, and is where rounding would show most
_CONTRIB = "com.microsoft"
_SHARED = {
    "q_axis": np.array([-1]),
    "q_step": np.float32(1 / 127),
    "q_zero": np.uint8(128),
    "q_least": np.float32(1e-12),
}


def quantize(path: Path, threads: int, exercise: Callable[[Session], object]) -> None:
    """Rewrite a graph's products in int8. `exercise` runs typical inputs through the session that it is given."""
    ranges = _activation_ranges(path, threads, exercise)
    model = onnx.load(path)
    graph, added = model.graph, dict[str, Any](_SHARED)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    replaced = {node.output[0] for node in _products(graph)}
    nodes: list[Any] = []
    for node in graph.node:
        if (result := node.output[0]) not in replaced:
            nodes.append(node)
            continue
        parts = _rounded(numpy_helper.to_array(constants[node.input[1]]), ranges[node.input[0]])
        added |= {f"{result}_{name}": values for name, values in parts.items()}
        nodes += _integer_product(node.input[0], result)

    read = {name for node in nodes for name in _inputs_of(node)}
    kept = [tensor for tensor in graph.initializer if tensor.name in read]
    tensors = [*kept, *(numpy_helper.from_array(np.asarray(values), name) for name, values in added.items())]
    quantized = helper.make_model(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors),
        opset_imports=[*model.opset_import, helper.make_opsetid(_CONTRIB, 1)],
        ir_version=model.ir_version,
        functions=model.functions,
    )
    for file in path.parent.iterdir():
        file.unlink()
    onnx.save(quantized, path, save_as_external_data=True, location=WEIGHTS, size_threshold=2**15)


def _products(graph: Any) -> list[Any]:
    wide = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 2 and tensor.dims[1] >= _NARROWEST}
    return [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in wide]


def _activation_ranges(path: Path, threads: int, exercise: Callable[[Session], object]) -> Arrays:
    """For each product's input, the largest value seen in each channel."""
    model = onnx.load(path, load_external_data=False)
    watched = list(dict.fromkeys(node.input[0] for node in _products(model.graph)))
    known = {value.name for value in model.graph.output}
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in watched if name not in known)
    onnx.save(model, path.with_name("watched.onnx"))
    ranges: Arrays = {}

    class Watching(OnnxRuntimeSession):
        def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
            results = super().run(inputs, list({*outputs, *watched}))
            for name in watched:
                seen = np.abs(results[name]).reshape(-1, results[name].shape[-1]).max(axis=0)
                ranges[name] = np.maximum(seen, ranges.get(name, 0))
            return {name: results[name] for name in outputs}

    exercise(Watching(path.with_name("watched.onnx"), "fp32", threads))
    return ranges


def _rounded(weight: NDArray[Any], ranges: NDArray[Any]) -> Arrays:
    # A channel that was small on the samples counts as an average one, as it may be large on other inputs.
    smoothing = np.sqrt(np.maximum(_relative(ranges), 1) / np.maximum(_relative(np.abs(weight).max(axis=1)), 0.1))
    weight = weight * smoothing[:, None]
    scale = np.maximum(np.abs(weight).max(axis=0), 1e-12) / (127 if hardware.has_exact_int8() else 63)
    return {"weight": np.round(weight / scale).astype(np.int8), "scale": scale, "gain": 1 / smoothing}


def _relative(values: NDArray[Any]) -> NDArray[Any]:
    return values / max(float(np.median(values)), 1e-6)


def _integer_product(value: str, result: str) -> list[Any]:
    """Scale each token to between -1 and 1, multiply in integers, and scale back."""
    even, high, low, depth, reach, unit, small, raw = (f"{result}_q{step}" for step in range(8))
    factors = [small, f"{result}_weight", "q_step", f"{result}_scale", "q_zero"]
    return [
        helper.make_node("Mul", [value, f"{result}_gain"], [even]),
        helper.make_node("ReduceMax", [even, "q_axis"], [high]),
        helper.make_node("ReduceMin", [even, "q_axis"], [low]),
        helper.make_node("Neg", [low], [depth]),
        helper.make_node("Max", [high, depth, "q_least"], [reach]),
        helper.make_node("Div", [even, reach], [unit]),
        helper.make_node("QuantizeLinear", [unit, "q_step", "q_zero"], [small]),
        helper.make_node("MatMulIntegerToFloat", factors, [raw], domain=_CONTRIB),
        helper.make_node("Mul", [raw, reach], [result]),
    ]


def _inputs_of(node: Any) -> list[str]:
    inner = [name for attribute in node.attribute for child in attribute.g.node for name in _inputs_of(child)]
    return [*node.input, *inner]
