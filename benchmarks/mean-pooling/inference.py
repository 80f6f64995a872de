"""Embeddings as they are commonly served on AWS's toolkit. Both it and we run this file unchanged."""

import torch
from transformers import AutoModel, AutoTokenizer


def model_fn(model_dir):
    return AutoModel.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)


def predict_fn(data, loaded):
    model, tokenizer = loaded
    batch = tokenizer(data["inputs"], padding=data.get("padding", True), truncation=True, return_tensors="pt")
    with torch.no_grad():
        tokens = model(**batch)[0]
    summed = (tokens * batch["attention_mask"][..., None]).sum(1)
    return {"embeddings": torch.nn.functional.normalize(summed)[0].tolist()}
