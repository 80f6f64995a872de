"""Serve the trace that compile.py made, with no pipeline, as inf1 needs. Each request is one text or one pair."""

import contextlib
import json
from pathlib import Path

import torch
from tokenizers import Tokenizer

with contextlib.suppress(ImportError):
    import torch_neuron  # noqa: F401  (it teaches torch.jit.load the chip's operators)

ROWS, TOKENS = 6, 128


def load_fn(model_dir):
    config = json.loads(Path(model_dir, "config.json").read_text())
    tokenizer = Tokenizer.from_file(f"{model_dir}/tokenizer.json")
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS, pad_id=config.get("pad_token_id") or 0)
    return torch.jit.load(f"{model_dir}/traced.pt"), tokenizer, config.get("id2label", {})


def predict_batch_fn(batch, model):
    texts = [data["inputs"] for data in batch]
    texts = [(one["text"], one["text_pair"]) if isinstance(one, dict) else one for one in texts]
    return [answer for start in range(0, len(texts), ROWS) for answer in classify(texts[start : start + ROWS], *model)]


def classify(texts, network, tokenizer, labels):
    rows = tokenizer.encode_batch([*texts, *[""] * (ROWS - len(texts))])
    inputs = [torch.tensor([getattr(row, name) for row in rows]) for name in ("ids", "attention_mask", "type_ids")]
    with torch.no_grad():
        scores, best = network(*inputs)[: len(texts)].softmax(-1).max(-1)
    pairs = zip(best.tolist(), scores.tolist(), strict=True)
    return [{"label": labels.get(str(index), f"LABEL_{index}"), "score": score} for index, score in pairs]
