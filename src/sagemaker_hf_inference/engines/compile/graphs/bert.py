"""Packed graphs for BERT, the encoders that differ from it only in names and heads, and BART as a classifier."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch

from sagemaker_hf_inference.engines.backends.packed import Packing
from sagemaker_hf_inference.engines.compile.graphs.builder import Attention, FeedForward, PackedGraph, UnlistedError

_LIKE_ROBERTA = ("roberta", "xlm-roberta", "camembert")
MODEL_TYPES = ("bert", "distilbert", "electra", "mpnet", *_LIKE_ROBERTA)


def write_bert(model: Any, graph: PackedGraph) -> Packing:
    config, base = model.config, model.base_model
    has_absolute_positions = getattr(config, "position_embedding_type", None) in (None, "absolute")
    if getattr(config, "is_decoder", False) or not has_absolute_positions:
        raise UnlistedError("a decoder, or relative positions")
    tokens = _embed(base, graph)
    blocks = base.transformer.layer if config.model_type == "distilbert" else base.encoder.layer
    bias_for = cache(partial(_bias, base, graph))
    for number, block in enumerate(blocks, start=1):
        # A classifier reads only the first token, so its last layer need not compute the others.
        picked = head_of(model) == "SequenceClassification" and number == len(blocks)
        tokens = graph.self_attention(tokens, _attention(block, config), bias_for(picked), picked)
        tokens = graph.feed_forward(tokens, feed_forward_of(block, config))
    write_head(model, tokens, graph)
    skipped_id = config.pad_token_id if config.model_type in _LIKE_ROBERTA else None
    if config.model_type == "mpnet":  # whatever its config says
        skipped_id = base.embeddings.padding_idx
    return Packing(graph.heads, first_position=0 if skipped_id is None else skipped_id + 1, unnumbered_id=skipped_id)


def _embed(base: Any, graph: PackedGraph) -> str:
    tables = base.embeddings
    tokens = graph.embed(tables.word_embeddings, "input_ids")
    if hasattr(tables, "token_type_embeddings"):
        tokens = graph.op("Add", tokens, graph.embed(tables.token_type_embeddings, "token_type_ids"))
    tokens = graph.op("Add", tokens, graph.embed(tables.position_embeddings, "position_ids"))
    tokens = graph.layer_norm(tokens, tables.LayerNorm)
    return graph.linear(tokens, base.embeddings_project) if hasattr(base, "embeddings_project") else tokens


def _bias(base: Any, graph: PackedGraph, picked: bool) -> str:
    """The mask, to which MPNet adds a learned number for each head and distance, the same in every layer."""
    if base.config.model_type != "mpnet":
        return graph.mask
    reach, encoder = base.config.max_position_embeddings, base.encoder
    table = encoder.relative_attention_bias(encoder.relative_position_bucket(-torch.arange(-reach, reach + 1)))
    return graph.op("Add", graph.op("Transpose", graph.by_distance(table, picked), perm=[2, 0, 1]), graph.mask)


def _attention(block: Any, config: Any) -> Attention:
    outer = block.attention
    if config.model_type == "distilbert":
        return Attention(outer.q_lin, outer.k_lin, outer.v_lin, outer.out_lin, block.sa_layer_norm)
    if config.model_type == "mpnet":
        return Attention(outer.attn.q, outer.attn.k, outer.attn.v, outer.attn.o, outer.LayerNorm)
    return Attention(outer.self.query, outer.self.key, outer.self.value, outer.output.dense, outer.output.LayerNorm)


def feed_forward_of(block: Any, config: Any) -> FeedForward:
    if config.model_type == "distilbert":
        return FeedForward(block.ffn.lin1, block.ffn.lin2, block.output_layer_norm, config.activation)
    if config.model_type == "bart":
        return FeedForward(block.fc1, block.fc2, block.final_layer_norm, config.activation_function)
    return FeedForward(block.intermediate.dense, block.output.dense, block.output.LayerNorm, config.hidden_act)


def write_head(model: Any, tokens: str, graph: PackedGraph) -> None:
    """Write the graph's outputs. For a sequence classifier, `tokens` has only the one of each text that it reads."""
    if (head := head_of(model)) == "":
        graph.output("last_hidden_state", tokens)
        if getattr(model, "pooler", None) is not None:
            graph.output("pooler_output", graph.dense(graph.pick(tokens), model.pooler.dense, "tanh"))
    elif head == "SequenceClassification":
        hidden, activation, last = _classifier(model)
        graph.output("logits", graph.head(tokens, (hidden, activation), (last, "")))
    elif head == "TokenClassification":
        graph.output("logits", graph.head(tokens, (model.classifier, "")))
    elif head == "QuestionAnswering":
        write_spans(graph.head(tokens, (model.qa_outputs, "")), graph)
    elif head == "MaskedLM":
        hidden, activation, norm, last = _word_predictor(model)
        graph.output("logits", graph.head(tokens, (hidden, activation), (norm, ""), (last, "")))
    else:
        raise UnlistedError(f"the head {head}")


def head_of(model: Any) -> str:
    return type(model).__name__.partition("For")[2]


def write_spans(both: str, graph: PackedGraph) -> None:
    for column, name in enumerate(["start_logits", "end_logits"]):
        graph.output(name, graph.op("Gather", both, graph.constant(np.int64(column)), axis=1))


def _classifier(model: Any) -> tuple[Any, str, Any]:
    kind = model.config.model_type
    if kind == "bert":
        return model.bert.pooler.dense, "tanh", model.classifier
    if kind == "deberta-v2":
        return model.pooler.dense, model.config.pooler_hidden_act, model.classifier
    if kind == "bart":
        return model.classification_head.dense, "tanh", model.classification_head.out_proj
    if kind == "distilbert":
        return model.pre_classifier, "relu", model.classifier
    return model.classifier.dense, "gelu" if kind == "electra" else "tanh", model.classifier.out_proj


def _word_predictor(model: Any) -> tuple[Any, str, Any, Any]:
    kind = model.config.model_type
    if kind == "deberta-v2" and not model.legacy:
        raise UnlistedError("DeBERTa's newer word head")
    if kind in ("bert", "deberta-v2"):
        head = model.cls.predictions
        return head.transform.dense, model.config.hidden_act, head.transform.LayerNorm, head.decoder
    if kind == "distilbert":
        return model.vocab_transform, model.config.activation, model.vocab_layer_norm, model.vocab_projector
    if kind == "electra":
        head = model.generator_predictions
        return head.dense, "gelu", head.LayerNorm, model.generator_lm_head
    return model.lm_head.dense, "gelu", model.lm_head.layer_norm, model.lm_head.decoder


def write_bart(model: Any, graph: PackedGraph) -> Packing:
    """BART as a classifier, which is what most zero-shot models are."""
    config = model.config
    if head_of(model) != "SequenceClassification" or graph.heads != config.decoder_attention_heads:
        raise UnlistedError("BART with another head, or with unequal numbers of heads")

    def embed(stack: Any, name: str) -> str:
        words, places = stack.embed_tokens, stack.embed_positions  # of BART's own classes
        scaled = graph.op("Mul", graph.embed(words, name, type(words)), graph.constant(np.float32(words.embed_scale)))
        tokens = graph.op("Add", scaled, graph.embed(places, "position_ids", type(places)))
        return graph.layer_norm(tokens, stack.layernorm_embedding)

    def attention(block: Any, name: str) -> Attention:
        layer = getattr(block, name)
        return Attention(layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj, getattr(block, f"{name}_layer_norm"))

    encoder, decoder = model.model.encoder, model.model.decoder
    source = embed(encoder, "input_ids")
    for block in encoder.layers:
        source = graph.self_attention(source, attention(block, "self_attn"), graph.mask)
        source = graph.feed_forward(source, feed_forward_of(block, config))
    tokens = embed(decoder, "decoder_input_ids")
    causal = graph.input("causal_mask", ["longest", "longest"], is_float=True)
    for block in decoder.layers:
        picked = block is decoder.layers[-1]  # only the closing token is classified
        mask = graph.input("picked_mask", ["texts", 1, 1, "longest"], is_float=True) if picked else causal
        tokens = graph.self_attention(tokens, attention(block, "self_attn"), mask, picked)
        tokens = graph.cross_attention(tokens, source, attention(block, "encoder_attn"), graph.mask, picked)
        tokens = graph.feed_forward(tokens, feed_forward_of(block, config))
    write_head(model, tokens, graph)
    graph.output("encoder_last_hidden_state", source)
    first, start = encoder.embed_positions.offset, config.decoder_start_token_id
    return Packing(graph.heads, first_position=first, picked_id=config.eos_token_id, decoder_start_id=start)
