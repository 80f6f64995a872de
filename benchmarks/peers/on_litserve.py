"""on_litserve.py FOLDER PORT WORKERS THREADS BATCH"""

import sys

import litserve
from classifier import Classifier

folder, (port, workers, threads, batch) = sys.argv[1], map(int, sys.argv[2:])


class Api(litserve.LitAPI):
    def setup(self, device):
        self.classify = Classifier(folder, threads)

    def decode_request(self, request):
        return request["inputs"]

    def predict(self, texts):
        return self.classify(texts)


if __name__ == "__main__":
    api = Api(max_batch_size=batch, batch_timeout=0.002)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=workers)
    server.run("127.0.0.1", port, num_api_servers=1, log_level="warning", generate_client_file=False)
