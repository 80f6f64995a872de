"""Cohere's and Jina's calls to rerank, on their routes and on /invocations, against sentence-transformers."""

import httpx
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder

from sagemaker_hf_inference.testing import Client
from tests.support import models, reference
from tests.support.clients import call_as_described, on_a_socket
from tests.support.services import close_to

cohere = pytest.importorskip("cohere")  # which the environment for transformers 4 lacks

QUERY, TEXTS = "Who makes honey?", ["The ferry is late.", "Bees make honey.", "Honey is sweet."]
CALL = {"query": QUERY, "documents": TEXTS}
LATE_ANSWER = "The ferry is late. " * 150 + "Bees make honey."


def scorer_for(folder):
    stock = reference.Kept(CrossEncoder, str(folder))
    return lambda texts: stock.predict([(QUERY, text) for text in texts], activation_fn=torch.nn.Sigmoid())


def best_first(scores):
    return close_to([[index, scores[index].item()] for index in np.argsort(-scores).tolist()], 1e-5)


def pairs_in(answer):
    return [[one["index"], one["relevance_score"]] for one in answer["results"]]


@pytest.fixture(scope="module")
def ranker():
    with Client(models.RANKING, engine="torch") as client:
        yield client, scorer_for(models.from_hub(models.RANKING))


@pytest.fixture(scope="module")
def clients(ranker):
    with on_a_socket(ranker[0]) as url, httpx.Client(trust_env=False) as http:
        yield [kind("any", base_url=url, httpx_client=http) for kind in (cohere.Client, cohere.ClientV2)]


def test_coheres_clients(ranker, clients):
    expected = best_first(ranker[1](TEXTS))
    for client in clients:
        answer = client.rerank(model="rerank-v3.5", **CALL)
        assert pairs_in(answer.dict()) == expected
        assert answer.id and not getattr(answer.results[0], "document", None)
        assert pairs_in(client.rerank(model="any", top_n=2, **CALL).dict()) == expected[:2]
        assert len(client.rerank(model="any", top_n=9, **CALL).results) == 3
        with pytest.raises(cohere.BadRequestError) as refusal:
            client.rerank(model="any", query=QUERY, documents=[])
        assert "documents" in refusal.value.body["message"]


def test_documents_with_fields(ranker, clients):
    documents = [{"title": "Ships", "text": TEXTS[0], "id": "7"}, {"text": TEXTS[1]}]
    answer = clients[0].rerank(query=QUERY, documents=documents, return_documents=True)
    assert pairs_in(answer.dict()) == best_first(ranker[1](TEXTS[:2]))
    assert [one.document.dict() for one in answer.results] == documents[::-1]
    answer = clients[0].rerank(query=QUERY, documents=documents, rank_fields=["title", "text"])
    assert pairs_in(answer.dict()) == best_first(ranker[1]([f"Ships\n{TEXTS[0]}", TEXTS[1]]))


def test_long_documents(ranker, clients):
    (client, score), (first, second) = ranker, clients
    answer = second.rerank(model="any", max_tokens_per_doc=2, priority=3, **CALL)
    assert pairs_in(answer.dict()) == best_first(score(["The ferry", "Bees make", "Honey is"]))

    def ranked(**options):
        response = client.request("POST", "/v1/rerank", {"query": QUERY, "documents": [LATE_ANSWER], **options})
        return response.json()["results"][0]["relevance_score"], "x-input-truncated" in response.headers

    assert ranked() == (close_to(score([LATE_ANSWER])[0], 1e-6), True)
    (one, is_cut), (whole, is_whole_cut) = ranked(max_chunks_per_doc=1), ranked(max_chunks_per_doc=2)
    assert (is_cut, is_whole_cut, whole > 10 * one, whole) == (True, False, True, ranked(long_text="max")[0])
    assert first.rerank(query=QUERY, documents=[LATE_ANSWER], max_chunks_per_doc=10).results[0].relevance_score == whole


def test_jinas_body_gets_its_documents_and_usage(ranker):
    answer = call_as_described(ranker[0], "/v1/rerank", CALL | {"model": "jina-reranker-v2", "top_n": 1})
    tokens = sum(len(models.tokenizer()(QUERY, text).input_ids) for text in TEXTS)
    assert (answer["model"], answer["usage"]) == ("model", {"total_tokens": tokens})
    assert [one["document"] for one in answer["results"]] == [{"text": TEXTS[1]}]
    assert "document" not in ranker[0].request("POST", "/v1/rerank", CALL | {"return_documents": False}).text


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/invocations"])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"top_n": 0}, "top_n"),
        ({"top_k": 1}, "no field 'top_k'"),
        ({"max_tokens_per_doc": 0}, "max_tokens_per_doc"),
        ({"relevant_spans": {"mode": "enabled"}}, "whole documents"),
        ({"return_embeddings": True}, "no embeddings"),
        ({"instruction": "Find bees"}, "no parameter 'instruction'"),
        ({"documents": ["a", {"image": "private"}]}, "Document 1 has no text"),
        ({"documents": [{"year": 1}], "rank_fields": ["year"]}, "must be a text"),
        ({"documents": ["\ud800"]}, "surrogate"),
        ({"documents": [LATE_ANSWER], "truncation": False}, "reads 512"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(ranker, path, fields, words):
    response = ranker[0].request("POST", path, CALL | fields)
    assert (response.status_code, words in response.json()["message"], "private" in response.text) == (400, True, False)


def test_every_body_gets_the_same_scores_on_invocations(tmp_path, ranker):
    models.tiny("BertForSequenceClassification", tmp_path, num_labels=1)  # nothing in it says that it ranks
    with Client(tmp_path, engine="torch") as plain:
        for client, score in (ranker, (plain, scorer_for(tmp_path))):
            texts = [*TEXTS, LATE_ANSWER]
            call, expected = {"query": QUERY, "documents": texts}, best_first(score(texts))
            for path in ("/v1/rerank", "/v2/rerank", "/invocations"):
                assert pairs_in(call_as_described(client, path, call)) == expected
            for path in ("/rerank", "/invocations"):
                answer = client.request("POST", path, {"query": QUERY, "texts": texts}).json()
                assert [list(one.values()) for one in answer] == expected
            answer = client.request("POST", "/invocations?top_n=1", call | {"api_version": 2}).json()
            assert (pairs_in(answer), "document" in answer["results"][0]) == (expected[:1], False)


def test_a_script_that_reads_the_body_gets_it_as_it_was_sent(tmp_path):
    script = "def predict_fn(data, model): return data"
    with Client(models.with_script(tmp_path, script, models.from_hub(models.RANKING)), engine="torch") as client:
        assert client.invoke(CALL).json() == CALL


def test_the_library_follows_the_limits_on_a_document_too(load, tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path / "plain", num_labels=1)
    CrossEncoder(str(tmp_path / "plain"), activation_fn=torch.nn.Tanh()).save(str(tmp_path), create_model_card=False)
    service = load(tmp_path, SAGEMAKER_HF_ENGINE="torch")

    def ask(text, **parameters):
        return service.ask({"query": QUERY, "texts": [text]}, **parameters)

    assert ask(TEXTS[0], max_tokens_per_doc=2) == ask("The ferry")
    assert ask(LATE_ANSWER, max_chunks_per_doc=99) == ask(LATE_ANSWER, long_text="max")
    cut = service.send({"query": QUERY, "texts": ["a", LATE_ANSWER], "max_chunks_per_doc": 2})
    assert cut.usage.truncated_inputs == [1]
