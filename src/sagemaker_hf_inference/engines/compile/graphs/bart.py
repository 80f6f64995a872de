"""A packed graph for BART as a classifier, which is what most zero-shot models are."""

from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.backends.onnx import Packing
from sagemaker_hf_inference.engines.compile.graphs.builder import GraphBuilder, UnlistedError
from sagemaker_hf_inference.engines.compile.graphs.layers import Attention, FeedForward, PackedLayers

MODEL_TYPES = ("bart",)


def write(model: Any, graph: GraphBuilder) -> Packing:
    config = model.config
    if type(model).__name__ != "BartForSequenceClassification":
        raise UnlistedError("BART with another head")
    if config.encoder_attention_heads != config.decoder_attention_heads:
        raise UnlistedError("unequal numbers of heads")
    layers = PackedLayers(graph, config.encoder_attention_heads, config.d_model)
    encoder, decoder = model.model.encoder, model.model.decoder

    source = _embed(encoder, graph.input("input_ids", ["tokens"]), graph)
    for block in encoder.layers:
        source = layers.attend(source, source, _attention(block.self_attn, block.self_attn_layer_norm), layers.mask)
        source = layers.feed_forward(source, _feed_forward(block, config))

    tokens = _embed(decoder, graph.input("decoder_input_ids", ["tokens"]), graph)
    causal = graph.input("causal_mask", ["longest", "longest"], is_float=True)
    for block in decoder.layers:
        # Only the closing token is classified, so the last layer computes no other.
        picked = block is decoder.layers[-1]
        queries = layers.pick(tokens) if picked else tokens
        mask = graph.input("picked_mask", ["texts", 1, 1, "longest"], is_float=True) if picked else causal
        self_attention = _attention(block.self_attn, block.self_attn_layer_norm)
        tokens = layers.attend(queries, tokens, self_attention, mask, picked=picked)
        cross_attention = _attention(block.encoder_attn, block.encoder_attn_layer_norm)
        tokens = layers.attend(tokens, source, cross_attention, layers.mask, picked=picked)
        tokens = layers.feed_forward(tokens, _feed_forward(block, config))

    head = model.classification_head
    graph.output("logits", graph.linear(graph.activate(graph.linear(tokens, head.dense), "tanh"), head.out_proj))
    graph.output("encoder_last_hidden_state", source)
    return Packing(
        config.encoder_attention_heads,
        first_position=encoder.embed_positions.offset,
        picked_id=config.eos_token_id,
        decoder_start_id=config.decoder_start_token_id,
    )


def _embed(stack: Any, ids: str, graph: GraphBuilder) -> str:
    words = graph.op("Gather", graph.constant(stack.embed_tokens.weight), ids)
    words = graph.op("Mul", words, graph.constant(np.float32(stack.embed_tokens.embed_scale)))
    places = graph.op("Gather", graph.constant(stack.embed_positions.weight), graph.input("position_ids", ["tokens"]))
    return graph.layer_norm(graph.op("Add", words, places), stack.layernorm_embedding)


def _attention(module: Any, norm: Any) -> Attention:
    return Attention(module.q_proj, module.k_proj, module.v_proj, module.out_proj, norm)


def _feed_forward(block: Any, config: Any) -> FeedForward:
    return FeedForward(block.fc1, block.fc2, block.final_layer_norm, config.activation_function)
