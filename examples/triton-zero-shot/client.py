"""Zero-shot classification with tritonclient: python client.py [HOST:PORT]

sagemaker-hf serve facebook/bart-large-mnli --task zero-shot-classification --name BART --batch-size 8 --port 8000
perf_analyzer -m BART -u 127.0.0.1:8000 --input-data requests.json --concurrency-range 1:8:7 -p 15000 -s 50
"""

import sys

import numpy as np
import tritonclient.http as triton

client = triton.InferenceServerClient(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8000")
arrays = {
    "sequence": np.array([["My parcel is two weeks late"], ["I was charged twice"]], object),
    "labels": np.array([["delivery", "billing", "cooking"]] * 2, object),
}
inputs = [
    triton.InferInput(name, list(array.shape), "BYTES").set_data_from_numpy(array) for name, array in arrays.items()
]
result = client.infer("BART", inputs)
for labels, scores in zip(result.as_numpy("ranked_labels"), result.as_numpy("scores"), strict=True):
    print(labels[0].decode(), f"{scores[0]:.4f}")
