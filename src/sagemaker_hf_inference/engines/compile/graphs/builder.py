"""Write an ONNX graph node by node, with its weights in a file beside it that runtimes map into memory."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_OPSET, _IR_VERSION = 20, 9
WEIGHTS = "weights.bin"
_PAGE = 4096
_ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "gelu": ("Gelu", {}),
    "gelu_new": ("Gelu", {"approximate": "tanh"}),
    "gelu_pytorch_tanh": ("Gelu", {"approximate": "tanh"}),
    "relu": ("Relu", {}),
    "tanh": ("Tanh", {}),
}


class UnlistedError(Exception):
    """The model is not one that we know how to write."""


class GraphBuilder:
    """Writes an ONNX graph node by node. Its values are the names of tensors."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._numbers = count()
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: dict[str, Any] = {}
        self._outputs: list[Any] = []
        path.with_name(WEIGHTS).write_bytes(b"")

    def input(self, name: str, shape: Sequence[str | int], *, is_float: bool = False) -> str:
        kind = TensorProto.FLOAT if is_float else TensorProto.INT64
        self._inputs[name] = helper.make_tensor_value_info(name, kind, shape)
        return name

    def output(self, name: str, value: str) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{next(self._numbers)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any) -> str:
        array = values.detach().float().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
        name = f"constant_{next(self._numbers)}"
        is_small = array.nbytes < 4 * _PAGE
        self._constants.append(numpy_helper.from_array(array, name) if is_small else self._store(array, name))
        return name

    def _store(self, array: NDArray[Any], name: str) -> Any:
        with self._path.with_name(WEIGHTS).open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": WEIGHTS, "offset": file.tell(), "length": array.nbytes}
            file.write(np.ascontiguousarray(array).data)
        tensor = TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.integers(*shape))

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def split(self, value: str, parts: int) -> list[str]:
        """Equal parts of the last axis."""
        name = f"Split_{next(self._numbers)}"
        names = [f"{name}_{part}" for part in range(parts)]
        self._nodes.append(helper.make_node("Split", [value], names, name, axis=-1, num_outputs=parts))
        return names

    def embed(self, table: Any, indices: str) -> str:
        return self.op("Gather", self.constant(_stock(table, torch.nn.Embedding).weight), indices)

    def linear(self, value: str, *layers: Any, scales: Sequence[float] = ()) -> str:
        """Several linear layers on one input as a single product, their outputs side by side and scaled."""
        factors = [*scales, *[1.0] * (len(layers) - len(scales))]
        pairs = [(_stock(layer, torch.nn.Linear), factor) for layer, factor in zip(layers, factors, strict=True)]
        weight = torch.cat([layer.weight.float() * factor for layer, factor in pairs])
        product = self.op("MatMul", value, self.constant(weight.T))
        if all(layer.bias is None for layer in layers):
            return product
        bias = torch.cat(
            [torch.zeros(layer.out_features) if layer.bias is None else layer.bias * factor for layer, factor in pairs]
        )
        return self.op("Add", product, self.constant(bias))

    def layer_norm(self, value: str, norm: Any) -> str:
        _stock(norm, torch.nn.LayerNorm)
        bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
        return self.op("LayerNormalization", value, self.constant(norm.weight), self.constant(bias), epsilon=norm.eps)

    def activate(self, value: str, name: str) -> str:
        if name not in _ACTIVATIONS:
            raise UnlistedError(f"the activation {name}")
        kind, attributes = _ACTIVATIONS[name]
        return self.op(kind, value, **attributes)

    def save(self) -> None:
        graph = helper.make_graph(self._nodes, "model", list(self._inputs.values()), self._outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        onnx.save(model, self._path)


def _stock(module: Any, kind: type) -> Any:
    """Require a layer's exact class: an adapter such as LoRA looks like it, but computes something else."""
    if type(module) is not kind:
        raise UnlistedError(f"a {type(module).__name__} in place of a {kind.__name__}")
    return module
