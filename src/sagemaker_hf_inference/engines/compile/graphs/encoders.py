"""Packed graphs for BERT and the encoders that differ from it only in names and heads."""

from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.backends.packed import Packing
from sagemaker_hf_inference.engines.compile.graphs.builder import GraphBuilder, UnlistedError
from sagemaker_hf_inference.engines.compile.graphs.layers import Attention, FeedForward, PackedLayers

_LIKE_ROBERTA = ("roberta", "xlm-roberta", "camembert")
MODEL_TYPES = ("bert", "distilbert", "electra", *_LIKE_ROBERTA)


def write(model: Any, graph: GraphBuilder) -> Packing:
    config = model.config
    if getattr(config, "is_decoder", False) or getattr(config, "position_embedding_type", None) not in (
        None,
        "absolute",
    ):
        raise UnlistedError("a decoder, or relative positions")
    head = type(model).__name__.partition("For")[2]
    layers = PackedLayers(graph, config.num_attention_heads, config.hidden_size)
    tokens = _embed(model.base_model, graph)
    blocks = _blocks(model.base_model)
    for number, (attention, feed_forward) in enumerate(blocks, start=1):
        # A classifier reads only the first token, so its last layer need not compute the others.
        picked = head == "SequenceClassification" and number == len(blocks)
        tokens = layers.attend(layers.pick(tokens) if picked else tokens, tokens, attention, layers.mask, picked=picked)
        tokens = layers.feed_forward(tokens, feed_forward)
    _write_head(model, head, tokens, graph, layers)
    skipped_id = config.pad_token_id if config.model_type in _LIKE_ROBERTA else None
    return Packing(
        config.num_attention_heads, first_position=0 if skipped_id is None else skipped_id + 1, unnumbered_id=skipped_id
    )


def _embed(base: Any, graph: GraphBuilder) -> str:
    tables = base.embeddings
    tokens = graph.embed(tables.word_embeddings, graph.input("input_ids", ["tokens"]))
    if hasattr(tables, "token_type_embeddings"):
        tokens = graph.op(
            "Add", tokens, graph.embed(tables.token_type_embeddings, graph.input("token_type_ids", ["tokens"]))
        )
    tokens = graph.op("Add", tokens, graph.embed(tables.position_embeddings, graph.input("position_ids", ["tokens"])))
    tokens = graph.layer_norm(tokens, tables.LayerNorm)
    return graph.linear(tokens, base.embeddings_project) if hasattr(base, "embeddings_project") else tokens


def _blocks(base: Any) -> list[tuple[Attention, FeedForward]]:
    if base.config.model_type == "distilbert":
        return [
            (
                Attention(
                    b.attention.q_lin, b.attention.k_lin, b.attention.v_lin, b.attention.out_lin, b.sa_layer_norm
                ),
                FeedForward(b.ffn.lin1, b.ffn.lin2, b.output_layer_norm, base.config.activation),
            )
            for b in base.transformer.layer
        ]
    blocks = []
    for block in base.encoder.layer:
        inner, outer = block.attention.self, block.attention.output
        attention = Attention(inner.query, inner.key, inner.value, outer.dense, outer.LayerNorm)
        up, down = block.intermediate, block.output
        blocks.append((attention, FeedForward(up.dense, down.dense, down.LayerNorm, base.config.hidden_act)))
    return blocks


def _write_head(model: Any, head: str, tokens: str, graph: GraphBuilder, layers: PackedLayers) -> None:
    if head == "":
        graph.output("last_hidden_state", tokens)
        if getattr(model, "pooler", None) is not None:
            graph.output("pooler_output", graph.activate(graph.linear(layers.pick(tokens), model.pooler.dense), "tanh"))
    elif head == "SequenceClassification":
        hidden, activation, last = _classifier(model)
        graph.output("logits", graph.linear(graph.activate(graph.linear(tokens, hidden), activation), last))
    elif head == "TokenClassification":
        graph.output("logits", graph.linear(tokens, model.classifier))
    elif head == "QuestionAnswering":
        both = graph.linear(tokens, model.qa_outputs)
        for column, name in enumerate(["start_logits", "end_logits"]):
            graph.output(name, graph.op("Gather", both, graph.constant(np.int64(column)), axis=1))
    elif head == "MaskedLM":
        hidden, activation, norm, last = _word_predictor(model)
        tokens = graph.layer_norm(graph.activate(graph.linear(tokens, hidden), activation), norm)
        graph.output("logits", graph.linear(tokens, last))
    else:
        raise UnlistedError(f"the head {head}")


def _classifier(model: Any) -> tuple[Any, str, Any]:
    kind = model.config.model_type
    if kind == "bert":
        return model.bert.pooler.dense, "tanh", model.classifier
    if kind == "distilbert":
        return model.pre_classifier, "relu", model.classifier
    return model.classifier.dense, "gelu" if kind == "electra" else "tanh", model.classifier.out_proj


def _word_predictor(model: Any) -> tuple[Any, str, Any, Any]:
    kind = model.config.model_type
    if kind == "bert":
        head = model.cls.predictions
        return head.transform.dense, model.config.hidden_act, head.transform.LayerNorm, head.decoder
    if kind == "distilbert":
        return model.vocab_transform, model.config.activation, model.vocab_layer_norm, model.vocab_projector
    if kind == "electra":
        head = model.generator_predictions
        return head.dense, "gelu", head.LayerNorm, model.generator_lm_head
    return model.lm_head.dense, "gelu", model.lm_head.layer_norm, model.lm_head.decoder
