"""Write an ONNX graph node by node, with its weights in a file beside it that runtimes map into memory."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.engines.backends.packed import DOWN, HEAD_INPUT, SWITCH, UP

_OPSET, _IR_VERSION = 20, 9
WEIGHTS = "weights.bin"
CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators
_PAGE = 4096
_CHANNEL_BLOCK = 16  # ONNX Runtime convolves so many channels at once
# What is added to attention's scores, the mask among it; or what makes that from the queries and the keys.
Bias = str | Callable[[str, str], str]


class UnlistedError(Exception):
    """The model is not one that we know how to write."""


class Target(NamedTuple):
    """What a graph may use that only some runtimes run well."""

    # Products as convolutions of one pixel. On x86, ONNX Runtime's kernel for those is faster than that for matrices.
    convolutions: bool = False
    fused_attention: bool = False  # ONNX Runtime's own operator, which never holds all the scores at once
    is_adaptable: bool = False  # a packed graph then takes adapters as inputs

    @classmethod
    def of(cls, runtime: str, precision: str, *, is_adaptable: bool = False) -> "Target":
        return cls(runtime == "onnx" and precision == "fp32" and hardware.is_x86(), runtime == "onnx", is_adaptable)


_PLAIN = Target()


class GraphBuilder:
    """A graph under construction. Its values are the names of tensors."""

    def __init__(self, path: Path, target: Target = _PLAIN) -> None:
        self._path, self.target = path, target
        self._numbers = count()
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: dict[str, Any] = {}
        self._outputs: list[Any] = []
        path.with_name(WEIGHTS).write_bytes(b"")

    def input(self, name: str, shape: Sequence[str | int | None], *, is_float: bool = False) -> str:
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

    def either(self, flag: str, if_set: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """The value of one of two branches, by the input of this name. What a branch writes is for it alone."""
        self._inputs[flag] = helper.make_tensor_value_info(flag, TensorProto.BOOL, [])
        return self.op("If", flag, then_branch=self._branch(if_set), else_branch=self._branch(otherwise))

    def _branch(self, write: Callable[[], str]) -> Any:
        first, result = len(self._nodes), write()
        self._nodes, nodes = self._nodes[:first], self._nodes[first:]
        return helper.make_graph(nodes, result, [], [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)])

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
        weight, bias = _joined(layers, scale)
        if self._convolves(*layers):
            return self._as_rows(self._convolve(self._as_picture(value, weight.shape[1]), weight, bias), len(weight))
        product = self.op("MatMul", value, self.constant(weight.T))
        return product if bias is None else self.op("Add", product, self.constant(bias))

    def dense(self, value: str, layer: Any, activation: str) -> str:
        return self.activate(self.linear(value, layer), activation)

    def perceptron(self, value: str, up: Any, activation: str, down: Any) -> str:
        """Two linear layers with an activation between them."""
        if self.target.is_adaptable or not self._convolves(up, down):
            return self.linear(self.dense(value, up, activation), down)
        wide = self.activate(self._convolve(self._as_picture(value, up.in_features), *_joined([up])), activation)
        return self._as_rows(self._convolve(wide, *_joined([down])), down.out_features)

    def _convolves(self, *layers: Any) -> bool:
        sizes = [size for layer in layers for size in _stock(layer, torch.nn.Linear).weight.shape]
        return self.target.convolutions and all(size % _CHANNEL_BLOCK == 0 for size in sizes)

    def _convolve(self, picture: str, weight: Any, bias: Any) -> str:
        constants = [weight[:, :, None, None]] + ([] if bias is None else [bias])
        return self.op("Conv", picture, *map(self.constant, constants))

    def _as_picture(self, rows: str, width: int) -> str:
        """Rows as a picture one pixel high, with a channel for each column."""
        return self.op("Transpose", self.reshape(rows, 1, 1, -1, width), perm=[0, 3, 1, 2])

    def _as_rows(self, picture: str, width: int) -> str:
        return self.reshape(self.op("Transpose", picture, perm=[0, 2, 3, 1]), -1, width)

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
        versions = {"": _OPSET, CONTRIB: 1} if self.target.fused_attention else {"": _OPSET}
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION), self._path)


def _joined(layers: Sequence[Any], scale: float = 1.0) -> tuple[Any, Any]:
    """The weight of linear layers side by side, the first scaled, and their bias if any has one."""
    pairs = [(_stock(layer, torch.nn.Linear), 1.0 if place else scale) for place, layer in enumerate(layers)]
    weight = torch.cat([layer.weight.float() * factor for layer, factor in pairs])
    biases = [torch.zeros(one.out_features) if one.bias is None else one.bias * factor for one, factor in pairs]
    return weight, None if all(layer.bias is None for layer in layers) else torch.cat(biases)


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
    the result again, so padding costs a few percent of a layer instead of all of it. So does an adapter's update,
    as each text has its own matrices.
    """

    def __init__(self, path: Path, model: Any, target: Target) -> None:
        super().__init__(path, target)
        heads, width = model.config.num_attention_heads, model.config.hidden_size
        self._paths = {layer: name for name, layer in model.named_modules()}
        self._by_text: set[str] = set()  # the values that have a row for each text, and not for each token
        self.head_layers: list[tuple[str, str]] = []
        self.heads, self._width, self._head_size = heads, width, width // heads
        self._spread = self.input("spread", ["texts", 1, "longest"])  # for each padded place, its token
        self._collect = self.input("collect", ["tokens", heads])  # for each token and head, its padded place
        self.mask = self.input("mask", ["texts", 1, 1, "longest"], is_float=True)
        self._indices_by_parts: dict[int, list[str]] = {}

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = super().op(kind, *inputs, **attributes)
        if not self._by_text.isdisjoint(inputs):
            self._by_text.add(name)
        return name

    def linear(self, value: str, *layers: Any, scale: float = 1.0) -> str:
        product = super().linear(value, *layers, scale=scale)
        by_text, width = value in self._by_text, sum(layer.out_features for layer in layers)

        def update() -> str:
            rows = self.reshape(value, 0, 1, 1, -1) if by_text else self.spread(value)
            each = [self.low_rank(rows, layer, 1.0 if place else scale) for place, layer in enumerate(layers)]
            padded = self.reshape(self.op("Concat", *each, axis=-1) if len(each) > 1 else each[0], -1, width)
            return padded if by_text else self.op("Gather", padded, self.input("places", ["tokens"]))

        result = self.adapted(product, layers, update)
        self._by_text |= {result} if by_text else set()
        return result

    def adapted(self, value: str, layers: Sequence[Any], update: Callable[[], str]) -> str:
        """`value`, plus an update that is only computed for a batch in which an adapter changes one of the layers."""
        if not self.target.is_adaptable:
            return value
        switch = SWITCH + " ".join(self._paths[layer] for layer in layers)
        return self.either(switch, lambda: self.op("Add", value, update()), lambda: self.op("Identity", value))

    def low_rank(self, rows: str, layer: Any, scale: float) -> str:
        """What each text's adapter adds to a layer's output, for rows of [texts, 1, any, inputs]."""
        down, up = (self.input(self._paths[layer] + end, [None] * 4, is_float=True) for end in (DOWN, UP))
        narrow = self.op("MatMul", rows, self.op("Transpose", down, perm=[0, 1, 3, 2]))
        return self.op("MatMul", narrow if scale == 1 else self.op("Mul", narrow, self.constant(np.float32(scale))), up)

    def head(self, value: str, *steps: tuple[Any, str]) -> str:
        """The last layers, each with its activation or "". An adapter may have its own, which then run outside."""
        if self.target.is_adaptable:
            self.output(HEAD_INPUT, value)
            self.head_layers = [(self._paths[layer], activation) for layer, activation in steps]
        for layer, activation in steps:
            value = (
                self.layer_norm(value, layer) if isinstance(layer, torch.nn.LayerNorm) else super().linear(value, layer)
            )
            value = self.activate(value, activation) if activation else value
        return value

    def embed(self, layer: Any, name: str, kind: type = torch.nn.Embedding) -> str:
        """An embedding layer's rows for the input of this name."""
        return self.op("Gather", self.constant(_stock(layer, kind).weight), self.input(name, ["tokens"]))

    def pick(self, tokens: str) -> str:
        """Of each text, the one token that a classifier reads."""
        self._by_text.add(picked := self.op("Gather", tokens, self.input("picked", ["texts"])))
        return picked

    def self_attention(self, tokens: str, layer: Attention, bias: Bias, picked: bool = False) -> str:
        """An attention block. With `picked`, it computes only the token of each text that a classifier reads."""
        if picked:
            return self.cross_attention(self.pick(tokens), tokens, layer, bias, picked)
        joined = self.linear(tokens, layer.query, layer.key, layer.value, scale=layer.scale or self._head_size**-0.5)

        def masked() -> str:
            return self.mix(self.by_head(joined, 3), bias)

        if self.target.fused_attention and bias == self.mask:
            self._indices(3)  # outside the branch, as every layer reads them
            mixed = self.either("is_fused", partial(self._fused, joined), masked)
        else:
            mixed = masked()
        return self._with_residual(mixed, tokens, layer.output, layer.norm)

    def _fused(self, joined: str) -> str:
        """Attention over texts of one length, in which nothing is masked."""
        sizes = self.op("Gather", self.op("Shape", self._spread), self.integers(0, 2))
        rows = self.op("Reshape", joined, self.op("Concat", sizes, self.integers(3 * self._width), axis=0))
        mixed = self.op("MultiHeadAttention", *self.split(rows, 3), num_heads=self.heads, scale=1.0, domain=CONTRIB)
        return self.reshape(mixed, -1, self._width)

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
        update = self.perceptron(tokens, layer.up, layer.activation, layer.down)
        return self.layer_norm(self.op("Add", update, tokens), layer.norm)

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
        return [self.op("Gather", pieces, index) for index in self._indices(parts)]

    def _indices(self, parts: int) -> list[str]:
        if parts not in self._indices_by_parts:
            first = self.op("Mul", self._spread, self.constant(np.int64(parts * self.heads)))
            each = np.arange(parts * self.heads, dtype=np.int64).reshape(parts, 1, -1, 1)
            self._indices_by_parts[parts] = [self.op("Add", first, self.constant(heads)) for heads in each]
        return self._indices_by_parts[parts]
