"""The routes of Text Embeddings Inference, against sentence-transformers and the model's own logits."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from sagemaker_hf_inference.testing import Client
from tests.support import models, reference
from tests.support.clients import call_as_described
from tests.support.faulty_folders import edit_json
from tests.support.services import close_to

TEXTS = ["The ferry is late.", "Bees make honey.", "Honey is sweet."]
QUERY = "Who makes honey?"


@pytest.fixture(scope="module")
def embedder():
    with Client(models.EMBEDDINGS, engine="torch") as client:
        yield client


@pytest.fixture(scope="module")
def stock():
    return reference.Kept(SentenceTransformer, str(models.from_hub(models.EMBEDDINGS)))


def test_embed(embedder, stock):
    assert call_as_described(embedder, "/embed", {"inputs": TEXTS}) == close_to(stock.encode(TEXTS))
    short = stock.encode(TEXTS[:1], truncate_dim=8, normalize_embeddings=True)
    assert call_as_described(embedder, "/embed", {"inputs": TEXTS[0], "dimensions": 8}) == close_to(short)
    assert call_as_described(embedder, "/v1/embeddings", {"input": TEXTS})["data"][2]["index"] == 2


def test_a_long_text_is_truncated_on_the_side_that_is_asked_for(embedder, stock):
    def embed(**options):
        return embedder.request("POST", "/embed", {"inputs": "bee " * 300 + "ferry " * 300, **options})

    left, right = embed(truncation_direction="Left"), embed()
    assert left.json() == close_to(stock.encode(["ferry " * 254]))
    assert right.json() == close_to(stock.encode(["bee " * 254]))
    assert (right.headers["x-input-truncated"], embed(truncate=False).status_code) == ("true", 400)


def test_similarity(embedder, stock):
    expected = stock.similarity(stock.encode(QUERY), stock.encode(TEXTS))[0]
    call = {"inputs": {"source_sentence": QUERY, "sentences": TEXTS}, "parameters": {"truncate": True}}
    assert call_as_described(embedder, "/similarity", call) == close_to(expected)


def test_tokenize(embedder):
    (tokens,) = call_as_described(embedder, "/tokenize", {"inputs": "Café bees"})
    assert [token["id"] for token in tokens] == models.tokenizer()("Café bees")["input_ids"]
    assert [tuple(token.values())[1:] for token in tokens] == [
        ("[CLS]", True, None, None),
        ("Café", False, 0, 4),
        ("bees", False, 5, 9),
        ("[SEP]", True, None, None),
    ]
    long = call_as_described(embedder, "/tokenize", {"inputs": ["a " * 5000, ""], "add_special_tokens": False})
    assert list(map(len, long)) == [5000, 0]


@pytest.mark.parametrize(
    ("path", "call", "status", "words"),
    [
        ("/embed", {"inputs": []}, 400, "1 or more items"),
        ("/embed", {"inputs": [101, 102]}, 400, "must be a text"),
        ("/embed", {"inputs": "a", "dimensions": 385}, 400, "at most 384"),
        ("/embed", {"inputs": "a", "prompt_name": "poem"}, 400, "no such"),
        ("/embed", {"inputs": "a", "truncation_direction": "private"}, 400, "truncation_direction"),
        ("/tokenize", {"inputs": "\ud800"}, 400, "surrogate"),
        ("/tokenize", {"inputs": "a" * 1_000_001}, 413, "MAX_TEXT_LENGTH"),
        ("/embed", {"inputs": "a " * 300, "truncate": False}, 400, "truncate\\"),
        ("/generate", {"inputs": "a"}, 400, "a model that writes text"),
        ("/rerank", {"query": "a", "texts": ["b"]}, 424, "cross-encoder"),
        ("/predict", {"inputs": "a"}, 424, "classifier"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(embedder, path, call, status, words):
    response = embedder.request("POST", path, call)
    assert (response.status_code, list(response.json())) == (status, ["error", "error_type"])
    assert words in response.text and "private" not in response.text


@pytest.mark.parametrize("task", ["text-ranking", None])
def test_rerank_with_or_without_the_task(task):
    scorer = reference.Kept(CrossEncoder, str(models.from_hub(models.RANKING)))
    logits = scorer.predict([(QUERY, text) for text in TEXTS])
    order, call = np.argsort(-logits).tolist(), {"query": QUERY, "texts": TEXTS}
    with Client(models.RANKING, task=task, engine="torch", parameters={"top_k": 1}) as client:
        raw = call_as_described(client, "/rerank", call | {"raw_scores": True, "return_text": True})
        scaled = call_as_described(client, "/rerank", call)
    assert raw == close_to([{"index": n, "score": logits[n], "text": TEXTS[n]} for n in order])
    assert scaled == close_to([{"index": n, "score": 1 / (1 + np.exp(-logits[n]))} for n in order], 1e-4)


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_predict(tmp_path, is_multi_label):
    model = models.tiny("BertForSequenceClassification", tmp_path, num_labels=3)
    edit_json(tmp_path / "config.json", problem_type="multi_label_classification" if is_multi_label else None)

    def expected(*texts, raw=False):
        with torch.no_grad():
            logits = model(**models.tokenizer()(*texts, return_tensors="pt")).logits[0]
        scores = logits if raw else logits.sigmoid() if is_multi_label else logits.softmax(0)
        return close_to([{"label": f"LABEL_{n}", "score": scores[n]} for n in scores.argsort(descending=True).tolist()])

    with Client(tmp_path, engine="torch") as client:
        assert call_as_described(client, "/predict", {"inputs": "a"}) == expected("a")
        assert call_as_described(client, "/predict", {"inputs": ["a", "b"]}) == expected("a", "b")
        batch = call_as_described(client, "/predict", {"inputs": [["a"], ["b", "c"]], "raw_scores": True})
        assert batch == [expected("a", raw=True), expected("b", "c", raw=True)]
        assert client.request("POST", "/predict", {"inputs": ["a", "b", "c"]}).status_code == 400
        assert client.request("POST", "/rerank", {"query": "a", "texts": ["b"]}).status_code == 424


SCRIPT = """
    import transformers
    seen = []
    def load_fn(model_dir): return None, transformers.AutoTokenizer.from_pretrained(model_dir)
    def predict_fn(data, model):
        seen.append(data)
        return [{"score": 1}] * 2 if "query" in data["inputs"] else [[3, 4]] * len(data["inputs"])
"""


def test_a_scripts_answer_is_used_only_if_it_has_the_routes_form(tmp_path):
    with Client(models.with_script(tmp_path, SCRIPT, models.from_hub(models.EMBEDDINGS))) as client:
        assert client.request("POST", "/embed", {"inputs": "a"}).json() == [[0.6, 0.8]]
        assert client.request("POST", "/embed", {"inputs": "a", "normalize": False}).json() == [[3, 4]]
        assert client.request("POST", "/predict", {"inputs": "a"}).status_code == 424
        unnumbered = client.request("POST", "/rerank", {"query": "a", "texts": ["b", "c"]})
        assert (unnumbered.status_code, "index" in unnumbered.text) == (424, True)
        client.script.seen.clear()
        assert (len(client.request("POST", "/tokenize", {"inputs": "a"}).json()[0]), client.script.seen) == (3, [])


def test_a_model_that_generates_lists_one_texts_tokens_as_tgi_does(tmp_path):
    with Client(models.tiny_writer("LlamaForCausalLM", tmp_path), engine="torch") as client:
        tokens = call_as_described(client, "/tokenize", {"inputs": "Hello there"})
        assert [token["text"] for token in tokens] == ["Hello", " there"]
        short = {"max_tokens": 2}
        call_as_described(client, "/generate", {"inputs": "a", "parameters": {"max_new_tokens": 2}})
        call_as_described(client, "/v1/completions", {"prompt": "a"} | short)
        for path in ("/v1/chat/completions", "/invocations"):
            call_as_described(client, path, {"messages": [{"role": "user", "content": "a"}]} | short)
        picture = {"type": "image_url", "image_url": {"url": "data:,"}}
        refusal = client.request("POST", "/v1/chat/completions", {"messages": [{"role": "user", "content": [picture]}]})
        assert (refusal.status_code, "only text" in refusal.text) == (400, True)


@pytest.mark.parametrize(
    ("kind", "task", "paths"),
    [
        ("BertModel", "sentence-embeddings", ["/embed", "/embed_all", "/v1/embeddings", "/similarity"]),
        ("BertModel", "feature-extraction", ["/embed_all"]),
        ("BertForSequenceClassification", "text-classification", ["/predict"]),
        ("BertForSequenceClassification", "text-ranking", ["/rerank"]),
    ],
)
def test_options_are_followed_inside_parameters(tmp_path, kind, task, paths):
    models.tiny(kind, tmp_path, num_labels=1)

    def call(path, text):
        if task == "text-ranking":
            return {"query": "a", "texts": [text]}
        compared = {"source_sentence": "a", "sentences": [text]}
        return {"input": text} if path.startswith("/v1") else {"inputs": compared if path == "/similarity" else text}

    with Client(tmp_path, task=task, engine="torch") as client:
        for path in (*paths, "/invocations", "/"):

            def send(text, path=path, **parameters):
                return client.request("POST", path, call(path, text) | {"parameters": parameters})

            bees, ferries = "bee " * 200, "ferry " * 200
            assert send(bees + ferries, truncate=True).json() == send(bees, truncate=True).json()
            left = send(bees + ferries, truncate=True, truncation_direction="Left")
            assert (left.status_code, left.json()) == (200, send(ferries, truncate=True).json())
            assert send(bees, truncate=False).status_code == send("a", prompt_name="poem").status_code == 400
            for name in ("normalize", "raw_scores"):  # each changes the answer, or is refused
                on, off = (send("a", **{name: value}) for value in (True, False))
                assert on.status_code == 400 or on.json() != off.json(), (path, name)
