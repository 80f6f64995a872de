"""Real Ray and Spark, on loopback. They have an environment of their own, as Ray's `serve` takes the place of ours."""

import json
import os

import pyarrow.parquet
import pytest

from sagemaker_hf_inference.core import libraries
from tests.support import models
from tests.support.servers import Server

libraries.keep_ray_on_loopback()
os.environ["RAY_AUTH_MODE"] = "disabled"  # or it writes a token to the home folder

REVIEWS = [f"Review {number} is {'very ' * (number % 9)}{['good', 'awful'][number % 2]}." for number in range(60)]
REVIEWS[7] = None


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    models.tiny("BertForSequenceClassification", folder, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    return folder


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("reviews"), pyarrow.table({"id": range(60), "review": REVIEWS})
    for part in range(4):
        pyarrow.parquet.write_table(table[15 * part : 15 * part + 15], folder / f"{part}.parquet")
    return folder


@pytest.fixture(scope="session")
def from_server(bert):
    """The rows of `reviews` with a server's answers."""
    with Server(bert, "--server", "native", "--engine", "torch") as server:
        replies = [server.client.post("/invocations", json={"inputs": review}) for review in REVIEWS]
    rows = [
        {"id": id, "review": review, "label": None, "score": None, "error": None} for id, review in enumerate(REVIEWS)
    ]
    answers = [json.loads(reply.text) for reply in replies]
    return [
        row | (one[0] if isinstance(one, list) else {"error": one["message"]})
        for row, one in zip(rows, answers, strict=True)
    ]
