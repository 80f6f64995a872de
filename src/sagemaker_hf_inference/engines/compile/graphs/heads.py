"""What an encoder's class computes from its last layer: labels, spans, words or a pooled vector."""

from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.compile.graphs.builder import GraphBuilder, UnlistedError
from sagemaker_hf_inference.engines.compile.graphs.layers import PackedLayers


def write_head(model: Any, head: str, tokens: str, graph: GraphBuilder, layers: PackedLayers) -> None:
    """Write the graph's outputs. For a sequence classifier, `tokens` has only the one of each text that it reads."""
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
        write_spans(graph.linear(tokens, model.qa_outputs), graph)
    elif head == "MaskedLM":
        hidden, activation, norm, last = _word_predictor(model)
        tokens = graph.layer_norm(graph.activate(graph.linear(tokens, hidden), activation), norm)
        graph.output("logits", graph.linear(tokens, last))
    else:
        raise UnlistedError(f"the head {head}")


def write_spans(both: str, graph: GraphBuilder) -> None:
    for column, name in enumerate(["start_logits", "end_logits"]):
        graph.output(name, graph.op("Gather", both, graph.constant(np.int64(column)), axis=1))


def _classifier(model: Any) -> tuple[Any, str, Any]:
    kind = model.config.model_type
    if kind == "bert":
        return model.bert.pooler.dense, "tanh", model.classifier
    if kind == "deberta-v2":
        return model.pooler.dense, model.config.pooler_hidden_act, model.classifier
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
