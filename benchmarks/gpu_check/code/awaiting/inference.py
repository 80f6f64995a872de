"""A script that waits, as for a feature store, and then calls its model on the event loop or in a thread."""

import asyncio

import torch
from transformers import AutoModel, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WAITING = set()


def model_fn(model_dir):
    return AutoModel.from_pretrained(model_dir).to(DEVICE), AutoTokenizer.from_pretrained(model_dir)


async def predict_fn(data, loaded):
    WAITING.add(id(data))
    await asyncio.sleep(0.2)
    waiting = len(WAITING)
    WAITING.remove(id(data))
    vector = await asyncio.to_thread(embed, data, *loaded) if data.get("in_thread") else embed(data, *loaded)
    return {"vector": vector, "waiting": waiting}


@torch.no_grad()
def embed(data, model, tokenizer):
    return model(**tokenizer(data["inputs"], return_tensors="pt").to(DEVICE))[0][0].mean(0).tolist()
