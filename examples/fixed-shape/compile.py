"""Trace a classifier for one shape: python compile.py MODEL OUTPUT_DIR

On inf1 this compiles for the chip. Anywhere else it makes a plain TorchScript trace, to try the hooks with.
Run it with a transformers that supports the installed torch; only serving needs ours.
"""

import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

try:
    from torch_neuron import trace
except ImportError:
    from torch.jit import trace

ROWS, TOKENS = 6, 128


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        has_types = getattr(self.model.config, "type_vocab_size", 1) > 1
        extra = {"token_type_ids": token_type_ids} if has_types else {}
        # Like the chip, the trace then refuses any other shape.
        return self.model(input_ids.view(ROWS, TOKENS), attention_mask.view(ROWS, TOKENS), **extra)[0]


source, output = sys.argv[1], Path(sys.argv[2])
model = AutoModelForSequenceClassification.from_pretrained(source, attn_implementation="eager")
tokenizer = AutoTokenizer.from_pretrained(source)
example = tokenizer(["A text."] * ROWS, padding="max_length", max_length=TOKENS, return_token_type_ids=True)
inputs = tuple(torch.tensor(example[name]) for name in ("input_ids", "attention_mask", "token_type_ids"))
tokenizer.save_pretrained(output)
model.config.save_pretrained(output)
trace(Logits(model).eval(), inputs).save(str(output / "traced.pt"))
shutil.copytree(Path(__file__).with_name("code"), output / "code", dirs_exist_ok=True)
