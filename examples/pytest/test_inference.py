"""Test a script as the server runs it, with no server.

pytest examples/pytest
"""

from pathlib import Path

import pytest

from sagemaker_hf_inference.testing import Client

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FROM_ACME = {"X-Amzn-SageMaker-Custom-Attributes": "acme"}


@pytest.fixture(scope="module")
def client():
    with Client(MODEL, code=Path(__file__).parent / "code") as client:
        yield client


def test_an_angry_ticket_pages_the_team(client, monkeypatch):
    paged = []
    monkeypatch.setattr(client.script, "page_on_call", paged.append)
    response = client.invoke({"inputs": "Broken again. This is useless."}, headers=FROM_ACME)
    assert (response.json(), paged) == ({"queue": "urgent"}, ["acme"])
    assert response.headers["X-Amzn-SageMaker-Custom-Attributes"] == "acme"


def test_plain_text_in_and_csv_out(client):
    response = client.invoke("Thanks, it works well now!", accept="text/csv", headers=FROM_ACME)
    assert response.text.split() == ["queue", "normal"]


def test_refusals_have_their_statuses(client):
    assert client.invoke({"inputs": "Hello"}).status_code == 422
    assert client.invoke({"text": "Hello"}, headers=FROM_ACME).status_code == 400
    assert client.invoke(b"<ticket/>", content_type="application/xml").status_code == 415
