"""on_triton.py FOLDER PORT WORKERS THREADS BATCH"""

import json
import sys

import numpy as np
from classifier import Classifier
from pytriton.decorators import batch as batched
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

folder, (port, workers, threads, batch) = sys.argv[1], map(int, sys.argv[2:])


def instance():
    classify = Classifier(folder, threads)

    @batched
    def infer(text):
        answers = classify([row[0].decode() for row in text])
        return {"answer": np.array([[json.dumps(answer).encode()] for answer in answers], object)}

    return infer


config = TritonConfig(http_address="127.0.0.1", http_port=port, allow_grpc=False, allow_metrics=False)
with Triton(config=config) as triton:
    tensors = [Tensor(name="text", dtype=bytes, shape=(1,))], [Tensor(name="answer", dtype=bytes, shape=(1,))]
    triton.bind("model", [instance() for _ in range(workers)], *tensors, config=ModelConfig(max_batch_size=batch))
    triton.serve()
