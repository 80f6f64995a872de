"""A script as users write them, which can also be told to break its CUDA context."""

import os

import torch
from transformers import AutoModel, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def model_fn(model_dir):
    return AutoModel.from_pretrained(model_dir).to(DEVICE), AutoTokenizer.from_pretrained(model_dir)


def predict_fn(data, loaded):
    model, tokenizer = loaded
    if data.get("break"):
        break_context()
    ids = torch.tensor([data["ids"]]) if "ids" in data else tokenizer(data["inputs"], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        tokens = model(input_ids=ids.to(DEVICE))[0]
    return {"vector": tokens[0].mean(0).tolist(), "process": os.getpid()}


def break_context():
    if DEVICE == "cpu":  # which has none, so torch is made to say what it would

        def fail():
            raise RuntimeError("CUDA error: device-side assert triggered")

        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail
        fail()
    torch.zeros(1, device=DEVICE)[torch.tensor([5], device=DEVICE)].item()
