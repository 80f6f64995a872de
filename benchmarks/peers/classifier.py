"""What a careful user of another server writes: a classifier exported to ONNX by hand, run on padded batches."""

import json
import os
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Classifier:
    def __init__(self, folder: str, threads: int) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        self._labels = json.loads(Path(folder, "config.json").read_text())["id2label"]
        self._tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self._tokenizer.enable_padding()
        self._tokenizer.enable_truncation(512)

    def __call__(self, texts: list[str]) -> list[list[dict]]:
        batch = self._tokenizer.encode_batch(texts)
        inputs = {"input_ids": [one.ids for one in batch], "attention_mask": [one.attention_mask for one in batch]}
        powers = np.exp(self._session.run(None, inputs)[0])
        return [[{"label": self._labels[str(row.argmax())], "score": float(row.max() / row.sum())}] for row in powers]
