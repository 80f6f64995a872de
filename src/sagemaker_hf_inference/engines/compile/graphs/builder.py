"""Write an ONNX graph node by node, with its weights in a file beside it that runtimes map into memory."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

_OPSET, _IR_VERSION = 20, 9
WEIGHTS = "weights.bin"
_PAGE = 4096
# What is added to attention's scores, the mask among it; or what makes that from the queries and the keys.
Bias = str | Callable[[str, str], str]


class UnlistedError(Exception):
    """The model is not one that we know how to write."""


class GraphBuilder:
    """A graph under construction. Its values are the names of tensors."""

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
        if array.nbytes < 4 * _PAGE:
            self._constants.append(numpy_helper.from_array(array, name))
            return name
        tensor = TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        tensor.data_location = TensorProto.EXTERNAL
        with self._path.with_name(WEIGHTS).open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            for key, value in {"location": WEIGHTS, "offset": file.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).data)
        self._constants.append(tensor)
        return name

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

    def linear(self, value: str, *layers: Any, scale: float = 1.0) -> str:
        """Several linear layers on one input as a single product, their outputs side by side and the first scaled."""
        pairs = [(_stock(layer, torch.nn.Linear), 1.0 if place else scale) for place, layer in enumerate(layers)]
        weight = torch.cat([layer.weight.float() * factor for layer, factor in pairs])
        product = self.op("MatMul", value, self.constant(weight.T))
        if all(layer.bias is None for layer in layers):
            return product
        biases = [torch.zeros(one.out_features) if one.bias is None else one.bias * factor for one, factor in pairs]
        return self.op("Add", product, self.constant(torch.cat(biases)))

    def dense(self, value: str, layer: Any, activation: str) -> str:
        return self.activate(self.linear(value, layer), activation)

    def layer_norm(self, value: str, norm: Any) -> str:
        _stock(norm, torch.nn.LayerNorm)
        bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
        return self.op("LayerNormalization", value, self.constant(norm.weight), self.constant(bias), epsilon=norm.eps)

    def activate(self, value: str, name: str) -> str:
        if name in ("gelu_new", "gelu_pytorch_tanh"):
            return self.op("Gelu", value, approximate="tanh")
        if name not in ("gelu", "relu", "tanh"):
            raise UnlistedError(f"the activation {name}")
        return self.op(name.capitalize(), value)

    def save(self) -> None:
        graph = helper.make_graph(self._nodes, "model", list(self._inputs.values()), self._outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        onnx.save(model, self._path)


def _stock(module: Any, kind: type) -> Any:
    """Require a layer's exact class: an adapter such as LoRA looks like it, but computes something else."""
    if type(module) is not kind:
        raise UnlistedError(f"a {type(module).__name__} in place of a {kind.__name__}")
    return module


class Attention(NamedTuple):
    query: Any
    key: Any
    value: Any
    output: Any
    norm: Any
    scale: float | None = None  # of the queries, if it is not the usual one


class FeedForward(NamedTuple):
    up: Any
    down: Any
    norm: Any
    activation: str


class PackedGraph(GraphBuilder):
    """Transformer layers over packed tokens: all texts of a batch end to end, with no padding between them.

    Only attention needs to know where a text ends. It gathers each text's tokens into a padded row, and collects
    the result again, so padding costs a few percent of a layer instead of all of it.
    """

    def __init__(self, path: Path, heads: int, width: int) -> None:
        super().__init__(path)
        self.heads, self._width, self._head_size = heads, width, width // heads
        self._spread = self.input("spread", ["texts", 1, "longest"])  # for each padded place, its token
        self._collect = self.input("collect", ["tokens", heads])  # for each token and head, its padded place
        self.mask = self.input("mask", ["texts", 1, 1, "longest"], is_float=True)
        self._indices: dict[tuple[int, int], str] = {}

    def embed(self, layer: Any, name: str, kind: type = torch.nn.Embedding) -> str:
        """An embedding layer's rows for the input of this name."""
        return self.op("Gather", self.constant(_stock(layer, kind).weight), self.input(name, ["tokens"]))

    def pick(self, tokens: str) -> str:
        """Of each text, the one token that a classifier reads."""
        return self.op("Gather", tokens, self.input("picked", ["texts"]))

    def self_attention(self, tokens: str, layer: Attention, bias: Bias, picked: bool = False) -> str:
        """An attention block. With `picked`, it computes only the token of each text that a classifier reads."""
        if picked:
            return self.cross_attention(self.pick(tokens), tokens, layer, bias, picked)
        joined = self.linear(tokens, layer.query, layer.key, layer.value, scale=layer.scale or self._head_size**-0.5)
        return self._with_residual(self.mix(self.by_head(joined, 3), bias), tokens, layer.output, layer.norm)

    def cross_attention(self, queries: str, source: str, layer: Attention, bias: Bias, picked: bool) -> str:
        """An attention block. `queries` has all tokens, or with `picked` one for each text."""
        key, value = self.by_head(self.linear(source, layer.key, layer.value), 2)
        query = self.linear(queries, layer.query, scale=layer.scale or self._head_size**-0.5)
        query = self.reshape(query, -1, self.heads, 1, self._head_size) if picked else self.by_head(query, 1)[0]
        return self._with_residual(self.mix([query, key, value], bias, picked), queries, layer.output, layer.norm)

    def mix(self, by_head: list[str], bias: Bias, picked: bool = False) -> str:
        """From scaled queries, keys and values by head, the packed tokens that attention gives."""
        query, key, value = by_head
        added = bias if isinstance(bias, str) else bias(query, key)
        scores = self.op("MatMul", query, self.op("Transpose", key, perm=[0, 1, 3, 2]))
        mixed = self.op("MatMul", self.op("Softmax", self.op("Add", scores, added), axis=-1), value)
        if not picked:
            mixed = self.op("Gather", self.reshape(mixed, -1, self._head_size), self._collect)
        return self.reshape(mixed, -1, self._width)

    def feed_forward(self, tokens: str, layer: FeedForward) -> str:
        return self._with_residual(self.dense(tokens, layer.up, layer.activation), tokens, layer.down, layer.norm)

    def _with_residual(self, update: str, tokens: str, projection: Any, norm: Any) -> str:
        return self.layer_norm(self.op("Add", self.linear(update, projection), tokens), norm)

    def by_distance(self, table: Any, picked: bool = False) -> str:
        """For each query and key, `table`'s entry for the query's place less the key's. Its middle one is for 0."""
        columns = self.input("columns", ["longest"])
        queries = self.constant(np.zeros((1, 1), np.int64)) if picked else self.reshape(columns, -1, 1)
        middle = self.op("Add", queries, self.integers(len(table) // 2))
        return self.op("Gather", self.constant(table), self.op("Sub", middle, columns))

    def spread(self, tokens: str) -> str:
        """Packed tokens as [texts, 1, longest, width]. What stands beyond a text's end must be masked."""
        return self.op("Gather", tokens, self._spread)

    def by_head(self, joined: str, parts: int) -> list[str]:
        """Split [tokens, parts * width] into parts of [texts, heads, longest, size], each with one copy."""
        pieces = self.reshape(joined, -1, self._head_size)
        return [self.op("Gather", pieces, self._index(part, parts)) for part in range(parts)]

    def _index(self, part: int, parts: int) -> str:
        if (part, parts) not in self._indices:
            first = self.op("Mul", self._spread, self.constant(np.int64(parts * self.heads)))
            heads = np.arange(part * self.heads, (part + 1) * self.heads, dtype=np.int64).reshape(1, -1, 1)
            self._indices[part, parts] = self.op("Add", first, self.constant(heads))
        return self._indices[part, parts]
