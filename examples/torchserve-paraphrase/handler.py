"""A TorchServe handler for a sentence-pair classifier that was traced at 6 rows of 128 tokens, as for Inferentia."""

import contextlib
import json

import torch
from tokenizers import Tokenizer
from ts.torch_handler.base_handler import BaseHandler

with contextlib.suppress(ImportError):
    import torch_neuron  # noqa: F401  (it teaches torch.jit.load the chip's operators)

ROWS, TOKENS = 6, 128


class ParaphraseHandler(BaseHandler):
    def initialize(self, context):
        super().initialize(context)
        self.tokenizer = Tokenizer.from_file(f"{context.system_properties['model_dir']}/tokenizer.json")
        self.tokenizer.enable_truncation(TOKENS)
        self.tokenizer.enable_padding(length=TOKENS)

    def preprocess(self, requests):
        bodies = [request.get("data") or request["body"] for request in requests]
        bodies = [body if isinstance(body, dict) else json.loads(body) for body in bodies]
        return [(body["seq_0"], body["seq_1"]) for body in bodies]

    def inference(self, pairs):
        rows = self.tokenizer.encode_batch([*pairs, *[""] * (ROWS - len(pairs))])
        columns = zip(*((row.ids, row.attention_mask, row.type_ids) for row in rows), strict=True)
        with torch.no_grad():
            return self.model(*map(torch.tensor, columns))[: len(pairs)]

    def postprocess(self, logits):
        return [{"paraphrase": score > 0.5, "score": score} for score in logits.softmax(-1)[:, 1].tolist()]
