"""Load the server that client.go describes: locust --headless --host http://127.0.0.1:8501 --users 8 --run-time 20s"""

from locust import HttpUser, task

PATH = "/v1/models/sentiment:predict"


class Caller(HttpUser):
    @task
    def text(self):
        self.client.post(PATH, json={"instances": ["The soup was lovely."]}, name="text")

    @task
    def token_ids(self):
        columns = {"input_ids": [[101, 8403, 102]], "attention_mask": [[1, 1, 1]]}
        self.client.post(PATH, json={"inputs": columns}, name="token ids")
