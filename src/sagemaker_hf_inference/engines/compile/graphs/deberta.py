"""A packed graph for DeBERTa-v2 and v3, whose attention also compares tokens with the distances between them."""

import sys
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from sagemaker_hf_inference.engines.backends.packed import Packing
from sagemaker_hf_inference.engines.compile.graphs.bert import feed_forward_of, head_of, write_head
from sagemaker_hf_inference.engines.compile.graphs.builder import Attention, PackedGraph, UnlistedError


class _Distances(NamedTuple):
    """The buckets of a batch's distances. Only those from `first` to before `end` occur, and only they are scored."""

    first: str
    end: str
    by_query: str  # [texts, heads, queries, keys], counted from `first`
    by_key: str  # the same, transposed
    mask: str


def write_deberta(model: Any, graph: PackedGraph) -> Packing:
    config, base = model.config, model.base_model
    blocks, encoder = base.encoder.layer, base.encoder
    if not encoder.relative_attention or blocks[0].attention.self.all_head_size != config.hidden_size:
        raise UnlistedError("DeBERTa without relative positions, or with narrower heads")
    classifies = head_of(model) == "SequenceClassification"
    kept = graph.input("kept", ["tokens", 1], is_float=True)
    tokens = embedded = graph.op("Mul", _embed(base.embeddings, graph), kept)
    distances_for = cache(partial(_distances, base, graph))
    for number, block in enumerate(blocks, start=1):
        has_convolution = number == 1 and encoder.conv is not None
        picked = classifies and number == len(blocks) and not has_convolution
        inner, outer = block.attention.self, block.attention.output
        scale = (inner.attention_head_size * (1 + sum(one in inner.pos_att_type for one in ("c2p", "p2c")))) ** -0.5
        bias = partial(_bias, inner, encoder.get_rel_embedding(), scale, distances_for(picked), graph)
        attention = Attention(inner.query_proj, inner.key_proj, inner.value_proj, outer.dense, outer.LayerNorm, scale)
        tokens = graph.self_attention(tokens, attention, bias, picked)
        tokens = graph.feed_forward(tokens, feed_forward_of(block, config))
        if has_convolution:
            tokens = graph.op("Add", tokens, _convolved(embedded, encoder.conv, graph))
            tokens = graph.op("Mul", graph.layer_norm(tokens, encoder.conv.LayerNorm), kept)
    write_head(model, graph.pick(tokens) if classifies and not picked else tokens, graph)
    return Packing(graph.heads)


def _embed(tables: Any, graph: PackedGraph) -> str:
    tokens = graph.embed(tables.word_embeddings, "input_ids")
    for name, table in (("position_ids", tables.position_embeddings), ("token_type_ids", tables.token_type_embeddings)):
        if table is not None:
            tokens = graph.op("Add", tokens, graph.embed(table, name))
    return graph.layer_norm(graph.linear(tokens, tables.embed_proj) if tables.embed_proj else tokens, tables.LayerNorm)


def _distances(base: Any, graph: PackedGraph, picked: bool) -> _Distances:
    encoder, reach = base.encoder, base.config.max_position_embeddings
    buckets = torch.arange(-reach, reach + 1)
    span = encoder.layer[0].attention.self.pos_ebd_size
    if encoder.position_buckets > 0:
        bucket_of = sys.modules[type(encoder).__module__].make_log_bucket_position
        buckets = bucket_of(buckets, encoder.position_buckets, encoder.max_relative_positions).long()
    by_pair = graph.by_distance((buckets + span).clamp(0, 2 * span - 1).numpy(), picked)
    first, last = (graph.reshape(graph.op(kind, by_pair), 1) for kind in ("ReduceMin", "ReduceMax"))

    mask = graph.input("pair_mask", ["texts", 1, "longest", "longest"], is_float=True)
    if picked:
        mask = graph.op("Slice", mask, graph.integers(0), graph.integers(1), graph.integers(2))
    shape = graph.op("Mul", graph.op("Shape", mask), graph.integers(1, graph.heads, 1, 1))
    by_query = graph.op("Expand", graph.op("Sub", by_pair, first), shape)
    by_key = graph.op("Transpose", by_query, perm=[0, 1, 3, 2])
    return _Distances(first, graph.op("Add", last, graph.integers(1)), by_query, by_key, mask)


def _bias(
    inner: Any, vectors: Any, scale: float, distances: _Distances, graph: PackedGraph, query: str, key: str
) -> str:
    """The scores of queries against distances and of distances against keys. `vectors` has one for each bucket."""
    heads = inner.num_attention_heads

    def used_part(table: Any, axis: int) -> str:
        return graph.op("Slice", graph.constant(table), distances.first, distances.end, graph.integers(axis))

    def scores(tokens: str, layer: Any, factor: float, indices: str) -> str:
        def update() -> str:
            added = graph.low_rank(used_part(vectors[None, None], 2), layer, factor)
            by_head = graph.reshape(graph.op("Transpose", added, perm=[0, 2, 1, 3]), 0, 0, heads, -1)
            return graph.op("Transpose", by_head, perm=[0, 2, 3, 1])

        projected = (layer(vectors) * factor).reshape(1, len(vectors), heads, -1).permute(0, 2, 3, 1)
        used = graph.adapted(used_part(projected, 3), [layer], update)
        return graph.op("GatherElements", graph.op("MatMul", tokens, used), indices, axis=3)

    bias = distances.mask
    if "c2p" in inner.pos_att_type:
        as_keys = inner.key_proj if inner.share_att_key else inner.pos_key_proj
        bias = graph.op("Add", scores(query, as_keys, 1.0, distances.by_query), bias)
    if "p2c" in inner.pos_att_type:
        as_queries = inner.query_proj if inner.share_att_key else inner.pos_query_proj
        transposed = scores(key, as_queries, scale, distances.by_key)
        bias = graph.op("Add", graph.op("Transpose", transposed, perm=[0, 1, 3, 2]), bias)
    return bias


def _convolved(embedded: str, layer: Any, graph: PackedGraph) -> str:
    """v2's convolution over neighbouring tokens, on rows with zeros beyond each text."""
    conv = layer.conv
    rows = graph.op("Transpose", graph.spread(embedded), perm=[0, 3, 1, 2])
    rows = graph.op("Mul", rows, graph.op("Exp", graph.mask))
    weights = graph.constant(conv.weight[:, :, None]), graph.constant(conv.bias)
    rows = graph.op("Conv", rows, *weights, pads=[0, conv.padding[0]] * 2, group=conv.groups)
    flat = graph.reshape(graph.op("Transpose", rows, perm=[0, 2, 3, 1]), -1, conv.out_channels)
    return graph.activate(graph.op("Gather", flat, graph.input("places", ["tokens"])), layer.conv_act)
