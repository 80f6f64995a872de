"""Make a folder with only an ONNX classifier, tokenizer.json and config.json, and serve it for client.py.

python export.py distilbert/distilbert-base-uncased-finetuned-sst-2-english onnx-model
sagemaker-hf serve onnx-model --name pipeline --port 8000
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

source, output = sys.argv[1], Path(sys.argv[2])
model, tokenizer = AutoModelForSequenceClassification.from_pretrained(source), AutoTokenizer.from_pretrained(source)
model.config.save_pretrained(output)
tokenizer.backend_tokenizer.save(str(output / "tokenizer.json"))

# Rows of unequal length, or the exporter may leave the mask out.
example = tokenizer(["A text.", "A longer text than that."], padding=True, return_tensors="pt")
names = ["input_ids", "attention_mask", *["token_type_ids"] * (getattr(model.config, "type_vocab_size", 1) > 1)]
axes = {name: {0: "rows", 1: "tokens"} for name in names}
inputs = {name: example[name] for name in names}
torch.onnx.export(
    model, (), output / "model.onnx", kwargs=inputs, dynamic_shapes=axes, external_data=False, verbose=False
)
