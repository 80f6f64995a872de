"""A packed graph for ModernBERT: norms before each block, rotary positions, local attention and gated layers."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch

from sagemaker_hf_inference.engines.backends.packed import MASKED, Packing
from sagemaker_hf_inference.engines.compile.graphs.bert import head_of, write_spans
from sagemaker_hf_inference.engines.compile.graphs.builder import PackedGraph, UnlistedError


def write_modernbert(model: Any, graph: PackedGraph) -> Packing:
    config, base = model.config, model.base_model
    distances = np.arange(-config.max_position_embeddings, config.max_position_embeddings + 1)
    window = np.where(np.abs(distances) <= config.local_attention // 2, np.float32(0), MASKED)
    masks = {False: graph.mask, True: graph.op("Add", graph.by_distance(window), graph.mask)}
    angles_for = cache(partial(_angles, base, graph))

    tokens = graph.embed(base.embeddings.tok_embeddings, "input_ids")
    tokens = graph.layer_norm(tokens, base.embeddings.norm)
    for block in base.layers:
        is_first = isinstance(block.attn_norm, torch.nn.Identity)
        joined = graph.linear(tokens if is_first else graph.layer_norm(tokens, block.attn_norm), block.attn.Wqkv)
        query, key, value = graph.by_head(joined, 3)
        is_local, size = _is_local(block), block.attn.head_dim
        query = _rotated(query, *angles_for(is_local, size**-0.5), size, graph)
        mixed = graph.mix([query, _rotated(key, *angles_for(is_local, 1.0), size, graph), value], masks[is_local])
        tokens = graph.op("Add", tokens, graph.linear(mixed, block.attn.Wo))
        signal, gate = graph.split(graph.linear(graph.layer_norm(tokens, block.mlp_norm), block.mlp.Wi), 2)
        gated = graph.op("Mul", graph.activate(signal, config.hidden_activation), gate)
        tokens = graph.op("Add", tokens, graph.linear(gated, block.mlp.Wo))
    _write_head(model, graph.layer_norm(tokens, base.final_norm), graph)
    # A padded position with no text in its window gets another value from each of transformers' attention kernels.
    return Packing(graph.heads, computes_padding=False)


def _is_local(block: Any) -> bool:
    if hasattr(block, "attention_type"):  # 4.57 tells it only by the window
        return bool(block.attention_type == "sliding_attention")
    return bool(block.attn.local_attention != (-1, -1))


def _angles(base: Any, graph: PackedGraph, is_local: bool, scale: float) -> tuple[str, str]:
    """The cosines and sines that turn each column's vectors, scaled. The sines have the signs that `_rotated` needs."""
    block = next(block for block in base.layers if _is_local(block) == is_local)
    arguments = torch.zeros(1), torch.arange(base.config.max_position_embeddings)[None]
    is_shared = hasattr(base, "rotary_emb")
    rotary = base.rotary_emb if is_shared else block.attn.rotary_emb
    if any(kind in str(rotary.rope_type) for kind in ("dynamic", "longrope")):
        raise UnlistedError("angles that depend on the text's length")
    cosines, sines = rotary(*arguments, block.attention_type) if is_shared else rotary(*arguments)
    signs = torch.tensor([-1.0, 1.0]).repeat_interleave(sines.shape[-1] // 2)
    columns = graph.input("columns", ["longest"])
    first, second = (graph.op("Gather", graph.constant(one[0] * scale), columns) for one in (cosines, sines * signs))
    return first, second


def _rotated(vectors: str, cosines: str, sines: str, size: int, graph: PackedGraph) -> str:
    swapped = graph.op("Gather", graph.reshape(vectors, 0, 0, 0, 2, size // 2), graph.integers(1, 0), axis=3)
    turned = graph.op("Mul", graph.reshape(swapped, 0, 0, 0, size), sines)
    return graph.op("Add", graph.op("Mul", vectors, cosines), turned)


def _write_head(model: Any, tokens: str, graph: PackedGraph) -> None:
    config, head = model.config, head_of(model)
    if head == "":
        graph.output("last_hidden_state", tokens)
        return
    if head not in ("SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM"):
        raise UnlistedError(f"the head {head}")
    if head == "SequenceClassification" and config.classifier_pooling == "cls":
        tokens = graph.pick(tokens)
    elif head == "SequenceClassification":  # the softmax of a mask gives each token that it shows an equal share
        mean = graph.op("MatMul", graph.op("Softmax", graph.mask, axis=-1), graph.spread(tokens))
        tokens = graph.reshape(mean, -1, config.hidden_size)
    last = model.decoder if head == "MaskedLM" else model.classifier
    logits = graph.head(tokens, (model.head.dense, config.classifier_activation), (model.head.norm, ""), (last, ""))
    if head == "QuestionAnswering":
        write_spans(logits, graph)
    else:
        graph.output("logits", logits)
