"""Classify with tritonclient, in binary and in JSON, and time it by length: python client.py [HOST:PORT]"""

import statistics
import sys
import time

import numpy as np
import tritonclient.http as triton

client = triton.InferenceServerClient(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8000")


def classify(texts, binary=True):
    text = triton.InferInput("TEXT", [len(texts)], "BYTES").set_data_from_numpy(np.array(texts, object))
    wanted = triton.InferRequestedOutput("PREDICTION", binary_data=binary)
    answers = client.infer("pipeline", [text], model_version="1", outputs=[wanted]).as_numpy("PREDICTION")
    return [answer.decode() if isinstance(answer, bytes) else answer for answer in answers]


for binary in (True, False):
    print(*classify(["The soup was lovely."], binary))

print("Tokens  Median ms")
for tokens in (8, 16, 32, 64, 128, 256, 512):
    times = []
    for _ in range(9):
        started = time.perf_counter()
        classify(["word " * (tokens - 2)])
        times.append(time.perf_counter() - started)
    print(f"{tokens:>6}  {statistics.median(times) * 1000:>9.1f}")
