"""Reranking on AWS's toolkit, which has no task for it."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def model_fn(model_dir):
    return AutoModelForSequenceClassification.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)


def predict_fn(data, loaded):
    model, tokenizer = loaded
    # One pair at a time, which on a CPU is quicker than padding them to the longest.
    pairs = [tokenizer(data["query"], text, truncation=True, return_tensors="pt") for text in data["texts"]]
    with torch.no_grad():
        return [{"index": index, "score": model(**pair).logits.sigmoid().item()} for index, pair in enumerate(pairs)]
