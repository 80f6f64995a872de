"""Write a decoder of the Llama family as the OpenVINO graph that OpenVINO GenAI pages and batches.

Its own exporter needs an older transformers, and GGUF would round the weights and lose Llama 3's scaled positions.
"""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openvino
import torch
from openvino import opset13 as ops
from openvino.op import Constant
from openvino.op.util import Variable, VariableInfo

GRAPH = "openvino_model.xml"
_WIDENING = "widening-"  # begins the name of a node that converts a 16-bit matrix to fp32
_DECOMPRESSION = {"name": "decompression", "version": "0"}
_INT8_GROUP = 64  # weights that share a scale
_HALVES = ((torch.bfloat16, openvino.Type.bf16), (torch.float16, openvino.Type.f16))


def write_decoder(model: Any, folder: Path, precision: str) -> None:
    with torch.no_grad():
        graph = _Writer(model, precision).graph()
    openvino.save_model(graph, folder / GRAPH, compress_to_fp16=False)
    _keep_narrow(folder / GRAPH)


class _Writer:
    def __init__(self, model: Any, precision: str) -> None:
        self._model, self._precision = model, precision
        self._ids, self._mask, self._positions = (
            _input(name, [-1, -1], np.int64) for name in ("input_ids", "attention_mask", "position_ids")
        )
        self._beams = _input("beam_idx", [-1], np.int32)
        self._cosines, self._sines = self._rotation(model.model.rotary_emb)
        self._sinks: list[Any] = []
        self._matrices: dict[int, Any] = {}  # the head may share the embedding's

    def graph(self) -> Any:
        body = self._model.model
        hidden = ops.gather(self._matrix(body.embed_tokens.weight), ops.convert(self._ids, np.int32), 0)
        for index, layer in enumerate(body.layers):
            hidden = ops.add(hidden, self._attention(layer.self_attn, _norm(layer.input_layernorm, hidden), index))
            hidden = ops.add(hidden, self._feed_forward(layer.mlp, _norm(layer.post_attention_layernorm, hidden)))
        logits = ops.result(self._linear(self._model.lm_head, _norm(body.norm, hidden)))
        logits.output(0).get_tensor().set_names({"logits"})
        return openvino.Model([logits], self._sinks, [self._ids, self._mask, self._positions, self._beams])

    def _rotation(self, rotary: Any) -> list[Any]:
        positions = ops.convert(ops.unsqueeze(self._positions, 2), np.float32)
        angles = ops.multiply(positions, _floats(rotary.inv_freq.reshape(1, 1, -1)))
        angles = ops.unsqueeze(ops.concat([angles, angles], -1), 1)
        scale = np.float32(rotary.attention_scaling)
        return [ops.multiply(wave(angles), scale) for wave in (ops.cos, ops.sin)]

    def _attention(self, attention: Any, hidden: Any, index: int) -> Any:
        config, width = self._model.config, attention.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads

        def split(name: str, count: int) -> Any:
            part = ops.reshape(self._linear(getattr(attention, f"{name}_proj"), hidden), [0, 0, count, width], True)
            if norm := getattr(attention, f"{name}_norm", None):
                part = _norm(norm, part)
            return ops.transpose(part, [0, 2, 1, 3])

        queries = self._rotated(split("q", heads), width)
        keys = self._with_past(self._rotated(split("k", kv_heads), width), f"{index}.key", kv_heads, width)
        values = self._with_past(split("v", kv_heads), f"{index}.value", kv_heads, width)
        # Paging replaces this node, with its mask and the past, by one that reads the cache.
        mask = ops.convert(ops.unsqueeze(self._mask, [1, 2]), np.bool_)
        keys, values = (_repeated(one, heads, kv_heads, width) for one in (keys, values))
        scale = ops.constant(np.float32(attention.scaling))
        mixed = ops.scaled_dot_product_attention(queries, keys, values, mask, scale)
        merged = ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, heads * width], True)
        return self._linear(attention.o_proj, merged)

    def _rotated(self, vectors: Any, width: int) -> Any:
        first, second = (ops.slice(vectors, [start], [start + width // 2], [1], [3]) for start in (0, width // 2))
        turned = ops.concat([ops.multiply(second, np.float32(-1)), first], -1)
        return ops.add(ops.multiply(vectors, self._cosines), ops.multiply(turned, self._sines))

    def _with_past(self, new: Any, name: str, heads: int, width: int) -> Any:
        info = VariableInfo()
        info.data_shape, info.data_type = openvino.PartialShape([-1, heads, -1, width]), openvino.Type.f32
        info.variable_id = f"past_key_values.{name}present.{name}"
        variable = Variable(info)
        shape = ops.concat([ops.gather(ops.shape_of(self._ids), [0], 0), ops.constant([heads, 0, width], np.int64)], 0)
        past = ops.read_value(ops.broadcast(np.float32(0), shape), variable)
        whole = ops.concat([ops.gather(past, self._beams, 0), new], 2)
        self._sinks.append(ops.assign(whole, variable))
        return whole

    def _feed_forward(self, mlp: Any, hidden: Any) -> Any:
        gate = ops.swish(self._linear(mlp.gate_proj, hidden))
        return self._linear(mlp.down_proj, ops.multiply(gate, self._linear(mlp.up_proj, hidden)))

    def _linear(self, layer: Any, hidden: Any) -> Any:
        product = ops.matmul(hidden, self._matrix(layer.weight), False, True)
        return product if layer.bias is None else ops.add(product, _floats(layer.bias.reshape(1, 1, -1)))

    def _matrix(self, weight: Any) -> Any:
        if id(weight) not in self._matrices:
            self._matrices[id(weight)] = _in_int8(weight) if self._precision == "int8" else _lossless(weight)
        return self._matrices[id(weight)]


def _input(name: str, shape: list[int], kind: Any) -> Any:
    parameter = ops.parameter(shape, kind, name=name)
    parameter.output(0).get_tensor().set_names({name})
    return parameter


def _floats(tensor: Any) -> Any:
    return ops.constant(tensor.detach().float().numpy())


def _norm(norm: Any, hidden: Any) -> Any:
    mean = ops.reduce_mean(ops.power(hidden, np.float32(2)), [-1], True)
    root = ops.sqrt(ops.add(mean, np.float32(norm.variance_epsilon)))
    return ops.multiply(_floats(norm.weight), ops.multiply(hidden, ops.divide(np.float32(1), root)))


def _repeated(vectors: Any, heads: int, kv_heads: int, width: int) -> Any:
    """Keys or values, with each key-value head once for every head that reads it."""
    if heads == kv_heads:
        return vectors
    spread = ops.broadcast(ops.unsqueeze(vectors, 2), [1, 1, heads // kv_heads, 1, 1], broadcast_spec="BIDIRECTIONAL")
    return ops.reshape(spread, [0, heads, -1, width], True)


def _lossless(weight: Any) -> Any:
    """A matrix in 16 bits if they hold it exactly. A step reads every weight, so that nearly halves its time."""
    for dtype, kind in _HALVES:
        if torch.equal((narrow := weight.detach().to(dtype)).to(weight.dtype), weight):
            stored = openvino.Tensor(kind, list(weight.shape))
            stored.data.view(np.int16)[:] = narrow.view(torch.int16).numpy()
            return ops.convert(Constant(stored), np.float32, name=f"{_WIDENING}{id(weight)}")
    return _floats(weight)


def _keep_narrow(path: Path) -> None:
    """Mark the matrices that must not be widened when the graph is opened. Python's interface cannot set that mark."""
    tree = ElementTree.parse(path)
    for layer in tree.iter("layer"):
        if layer.get("name", "").startswith(_WIDENING):
            ElementTree.SubElement(ElementTree.SubElement(layer, "rt_info"), "attribute", _DECOMPRESSION)
    tree.write(path)


def _in_int8(weight: Any) -> Any:
    rows, columns = weight.shape
    groups = weight.detach().float().reshape(rows, -1, _INT8_GROUP if columns % _INT8_GROUP == 0 else columns)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-12)
    whole = ops.convert(ops.constant((groups / scales).round().to(torch.int8).numpy()), np.float32)
    return ops.reshape(ops.multiply(whole, _floats(scales)), [rows, columns], False)
