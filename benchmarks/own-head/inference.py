"""An encoder under a head of the script's own, kept in a global. Both AWS's toolkit and we run this file unchanged."""

import torch
from transformers import AutoModel, AutoTokenizer

tagger = tokenizer = None


class Tagger(torch.nn.Module):
    def __init__(self, model_dir):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(model_dir)
        torch.manual_seed(0)  # in place of trained weights
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, 5)

    def forward(self, **batch):
        return self.head(self.encoder(**batch).last_hidden_state.mean(1)).sigmoid()


def model_fn(model_dir):
    global tagger, tokenizer
    tagger, tokenizer = Tagger(model_dir).eval(), AutoTokenizer.from_pretrained(model_dir)


def predict_fn(data, model):
    with torch.no_grad():
        return {"scores": tagger(**tokenizer(data["inputs"], truncation=True, return_tensors="pt"))[0].tolist()}
