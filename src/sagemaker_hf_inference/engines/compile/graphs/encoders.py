"""Packed graphs for BERT and the encoders that differ from it only in names and heads."""

from functools import cache, partial
from typing import Any

import torch

from sagemaker_hf_inference.engines.backends.onnx import Packing
from sagemaker_hf_inference.engines.compile.graphs.builder import GraphBuilder, UnlistedError
from sagemaker_hf_inference.engines.compile.graphs.heads import write_head
from sagemaker_hf_inference.engines.compile.graphs.layers import Attention, FeedForward, PackedLayers

_LIKE_ROBERTA = ("roberta", "xlm-roberta", "camembert")
MODEL_TYPES = ("bert", "distilbert", "electra", "mpnet", *_LIKE_ROBERTA)


def write(model: Any, graph: GraphBuilder) -> Packing:
    config = model.config
    has_absolute_positions = getattr(config, "position_embedding_type", None) in (None, "absolute")
    if getattr(config, "is_decoder", False) or not has_absolute_positions:
        raise UnlistedError("a decoder, or relative positions")
    head = type(model).__name__.partition("For")[2]
    layers = PackedLayers(graph, config.num_attention_heads, config.hidden_size)
    tokens = _embed(model.base_model, graph)
    blocks = _blocks(model.base_model)
    bias_for = cache(partial(_bias, model.base_model, graph, layers))
    for number, (attention, feed_forward) in enumerate(blocks, start=1):
        # A classifier reads only the first token, so its last layer need not compute the others.
        picked = head == "SequenceClassification" and number == len(blocks)
        bias = bias_for(picked)
        tokens = layers.attend(layers.pick(tokens) if picked else tokens, tokens, attention, bias, picked=picked)
        tokens = layers.feed_forward(tokens, feed_forward)
    write_head(model, head, tokens, graph, layers)
    skipped_id = config.pad_token_id if config.model_type in _LIKE_ROBERTA else None
    if config.model_type == "mpnet":  # whatever its config says
        skipped_id = model.base_model.embeddings.padding_idx
    first_position = 0 if skipped_id is None else skipped_id + 1
    return Packing(config.num_attention_heads, first_position=first_position, unnumbered_id=skipped_id)


def _embed(base: Any, graph: GraphBuilder) -> str:
    tables = base.embeddings
    tokens = graph.embed(tables.word_embeddings, graph.input("input_ids", ["tokens"]))
    if hasattr(tables, "token_type_embeddings"):
        types = graph.embed(tables.token_type_embeddings, graph.input("token_type_ids", ["tokens"]))
        tokens = graph.op("Add", tokens, types)
    tokens = graph.op("Add", tokens, graph.embed(tables.position_embeddings, graph.input("position_ids", ["tokens"])))
    tokens = graph.layer_norm(tokens, tables.LayerNorm)
    return graph.linear(tokens, base.embeddings_project) if hasattr(base, "embeddings_project") else tokens


def _bias(base: Any, graph: GraphBuilder, layers: PackedLayers, picked: bool) -> str:
    """The mask, to which MPNet adds a learned number for each head and distance, the same in every layer."""
    if base.config.model_type != "mpnet":
        return layers.mask
    reach = base.config.max_position_embeddings
    buckets = base.encoder.relative_position_bucket(-torch.arange(-reach, reach + 1))
    table = base.encoder.relative_attention_bias(buckets)
    return graph.op("Add", graph.op("Transpose", layers.by_distance(table, picked=picked), perm=[2, 0, 1]), layers.mask)


def _blocks(base: Any) -> list[tuple[Attention, FeedForward]]:
    if base.config.model_type == "distilbert":
        return [_distilbert_block(block, base.config) for block in base.transformer.layer]
    return [_bert_block(block, base.config) for block in base.encoder.layer]


def _distilbert_block(block: Any, config: Any) -> tuple[Attention, FeedForward]:
    inner = block.attention
    attention = Attention(inner.q_lin, inner.k_lin, inner.v_lin, inner.out_lin, block.sa_layer_norm)
    return attention, FeedForward(block.ffn.lin1, block.ffn.lin2, block.output_layer_norm, config.activation)


def _bert_block(block: Any, config: Any) -> tuple[Attention, FeedForward]:
    if config.model_type == "mpnet":
        inner = block.attention.attn
        attention = Attention(inner.q, inner.k, inner.v, inner.o, block.attention.LayerNorm)
    else:
        inner, outer = block.attention.self, block.attention.output
        attention = Attention(inner.query, inner.key, inner.value, outer.dense, outer.LayerNorm)
    up, down = block.intermediate, block.output
    return attention, FeedForward(up.dense, down.dense, down.LayerNorm, config.hidden_act)
