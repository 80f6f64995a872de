"""On every route an option is honoured or refused, and a model answers as its own library would."""

import io
import json
import logging

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

from sagemaker_hf_inference.testing import Client
from tests.support import models, reference
from tests.support.clients import call_as_described, client_for
from tests.support.every_task import CASES, SOUND, load_case
from tests.support.faulty_folders import edit_json
from tests.support.media import file_of, in_base64, tone
from tests.support.services import close_to

TEXTS = ["The ferry is late.", "Bees make honey.", "Honey is sweet."]
QUERY, LONG = "Who makes honey?", "bee " * 300 + "ferry " * 300
RANKING = {"query": QUERY, "texts": TEXTS}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def refused(client, path, call):
    response = client.request("POST", path, call)
    assert response.status_code == 400, response
    return response.text


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """A client for MiniLM with a prompt, the library's model, and that model less its Normalize module."""
    folder = tmp_path_factory.mktemp("embedder")
    model = SentenceTransformer(str(models.from_hub(models.EMBEDDINGS)), prompts={"query": "find: "})
    model.save(str(folder))
    with Client(folder, engine="torch") as client:
        yield client, reference.copy_of(model), reference.copy_of(SentenceTransformer(modules=list(model)[:2]))


ROUTES = {
    "/invocations": ("inputs", lambda answer: answer["embeddings"]),
    "/": ("inputs", lambda answer: answer),
    "/embed": ("inputs", lambda answer: answer),
    "/v1/embeddings": ("input", lambda answer: [one["embedding"] for one in answer["data"]]),
}


@pytest.mark.parametrize("path", ROUTES)
def test_each_route_for_embeddings_follows_the_same_options(embedder, path):
    (client, model, unnormalized), (field, vectors_in) = embedder, ROUTES[path]

    def embed(texts, **options):
        response = client.request("POST", path, {field: texts, **options})
        assert response.status_code == 200, response
        return vectors_in(response.json())

    assert embed(TEXTS, prompt_name="query") == close_to(model.encode(TEXTS, prompt_name="query"))
    assert embed(TEXTS, normalize=False) == close_to(unnormalized.encode(TEXTS))
    assert embed(TEXTS, normalize=True, dimensions=8) == close_to(unit(model.encode(TEXTS)[:, :8]))
    assert embed([LONG], truncate=True, truncation_direction="Left") == close_to(model.encode(["ferry " * 254]))
    assert embed([LONG], long_text="mean") == close_to(embed([LONG], parameters={"long_text": "mean"}), 1e-6)
    assert embed([LONG], long_text="mean") != close_to(embed([LONG], truncate=None))
    for options, words in [
        ({"truncate": False}, "602 tokens"),
        ({"truncate": "END"}, "truncate"),
        ({"dimensions": 385}, "at most 384"),
        ({"prompt_name": "poem"}, "no such"),
        ({"raw_scores": True}, "raw_scores"),
        ({"encoding_format": "binary"}, "encoding_format"),
    ]:
        assert words in refused(client, path, {field: [LONG], **options})


def test_openais_vectors_have_unit_length_whatever_makes_them(tmp_path):
    model = models.tiny("BertModel", tmp_path)
    with torch.no_grad():
        mean = model(**models.tokenizer()(TEXTS[0], return_tensors="pt")).last_hidden_state.mean(1).numpy()
    with Client(tmp_path, task="sentence-embeddings", engine="torch") as client:
        assert client.invoke({"inputs": TEXTS[:1]}).json() == {"embeddings": close_to(mean)}
        (answer,) = call_as_described(client, "/v1/embeddings", {"input": TEXTS[0], "user": "u", "truncate": True})[
            "data"
        ]
        assert answer["embedding"] == close_to(unit(mean)[0])
    script = "def load_fn(model_dir): pass\ndef predict_fn(data, model): return [[3, 4, 12]]"
    with Client(models.with_script(tmp_path, script)) as client:
        (answer,) = client.request("POST", "/v1/embeddings", {"input": "a", "dimensions": 2}).json()["data"]
        assert answer["embedding"] == [0.6, 0.8]
        assert "at most 3" in refused(client, "/v1/embeddings", {"input": "a", "dimensions": 4})


@pytest.mark.parametrize(
    ("kind", "config", "is_causal"),
    [
        ("LlamaForCausalLM", {}, True),
        ("MistralModel", {"num_key_value_heads": 2}, True),
        ("MixtralModel", {"num_key_value_heads": 2}, True),
        ("GPT2LMHeadModel", {}, True),
        ("BertModel", {"is_decoder": True}, True),
        ("BertModel", {"initializer_range": 0.02}, False),
    ],
)
def test_a_causal_model_is_pooled_by_its_last_token(load, tmp_path, caplog, kind, config, is_causal):
    model = models.tiny(kind, tmp_path, **config).base_model
    edit_json(tmp_path / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    with caplog.at_level(logging.INFO), torch.no_grad():
        service = load(tmp_path, HF_TASK="sentence-embeddings", SAGEMAKER_HF_ENGINE="torch")
        words = transformers.AutoTokenizer.from_pretrained(tmp_path)
        tokens = [model(torch.tensor([words(text).input_ids]))[0][0] for text in (*TEXTS, "A")]
    expected = [one[-1] if is_causal else one.mean(0) for one in tokens]
    assert service.ask([*TEXTS, "A"]) == {"embeddings": close_to(expected)}
    assert ("the last token's vector" if is_causal else "the mean of") in caplog.text


@pytest.fixture(scope="module")
def ranker():
    """A cross-encoder whose config.json asks for raw scores, served with no task named; and those scores."""
    scorer = reference.Kept(CrossEncoder, str(models.from_hub(models.RANKING)))
    scores = scorer.predict([(QUERY, text) for text in TEXTS])
    with Client(models.RANKING, engine="torch") as client:
        yield client, scores


def test_a_cross_encoder_gives_the_scores_that_its_config_asks_for(ranker):
    client, scores = ranker
    pairs = [{"text": QUERY, "text_pair": text} for text in TEXTS]
    assert [one["score"] for one in client.invoke({"inputs": pairs}).json()] == close_to(scores)
    assert scores.max() > 1
    assert client.invoke({"inputs": pairs[0] | {"text_pair": LONG}}).headers["x-input-truncated"] == "true"


def test_a_ranking_follows_its_options_wherever_they_stand(ranker):
    (client, scores), options = ranker, {"top_n": 2, "return_text": True, "truncate": True}
    for is_raw in (True, False):
        given = options | {"raw_scores": is_raw}
        values = scores if is_raw else 1 / (1 + np.exp(-scores))
        expected = [{"index": n, "score": values[n], "text": TEXTS[n]} for n in np.argsort(-scores)[:2].tolist()]
        for path, call in [
            ("/rerank", RANKING | given),
            ("/invocations", RANKING | given),
            ("/invocations", {"inputs": RANKING} | given),
            ("/invocations", {"inputs": RANKING | given}),
            ("/invocations", {"inputs": RANKING, "parameters": given}),
            (f"/invocations?top_n=2&return_text=true&raw_scores={is_raw}", RANKING),
        ]:
            assert client.request("POST", path, call).json() == close_to(expected), (path, call)


@pytest.mark.parametrize(
    ("path", "call", "words"),
    [
        ("/rerank", RANKING | {"top_n": 0}, "top_n"),
        ("/rerank", RANKING | {"top_k": 1}, "no field 'top_k'"),
        ("/invocations", RANKING | {"normalize": True}, "no parameter 'normalize'"),
        ("/invocations", RANKING | {"top_n": "two"}, "top_n"),
        ("/invocations", {"inputs": {"text": "a", "text_pair": "b"}, "return_text": True}, "Only a ranking"),
        ("/invocations", {"inputs": [{"text": "a", "text_pair": "b", "top_k": 1}]}, "cannot differ by input"),
        ("/invocations", {"inputs": RANKING, "params": {"top_k": 1}}, "Correct it to 'parameters'"),
        ("/v1/models/model:predict", {"instances": ["a"], "top_k": 1}, "no field 'top_k'"),
        ("/tokenize", {"inputs": "a", "truncate": True}, "no field 'truncate'"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_an_option_that_cannot_be_followed_is_refused(ranker, path, call, words):
    assert words in refused(ranker[0], path, call)


def test_a_classifier_follows_options_beside_its_inputs_and_passes_over_data(load, tmp_path):
    service = load_case(load, "text-classification", tmp_path)

    def answer(**fields):
        return json.loads(service.send({"inputs": "Fine.", **fields}).body)

    assert answer(raw_scores=True, top_k=2) == service.ask("Fine.", function_to_apply="none", top_k=2)
    assert answer(top_k=2, parameters={"top_k": 1}) == service.ask("Fine.", top_k=1)
    data = {"id": 7, "options": {"wait_for_model": True}, "raw_scores": False, "normalize": False, "prompt_name": None}
    assert answer(**data) == service.ask("Fine.")
    hooked = models.with_script(tmp_path, "import json\ndef input_fn(body, content_type): return json.loads(body)")
    assert load_case(load, "text-classification", hooked).send({"inputs": "Fine.", "normalize": True}).status == 200


def test_a_scripts_own_model_is_not_called_without_an_option_that_was_asked_for(load, tmp_path):
    service = load(models.with_script(tmp_path, "def load_fn(model_dir): return lambda inputs, **options: options"))
    refusal = service.send({"inputs": "a", "normalize": True})
    assert (refusal.status, b'move it to \\"parameters' in refusal.body) == (400, True)
    assert service.ask("a", normalize=True) == {"normalize": True}
    assert service.send({"inputs": "a", "normalize": False, "id": 7}).body == b"{}"


@pytest.mark.parametrize("case", ["zero-shot-image-classification", "zero-shot-audio-classification"])
def test_zero_shot_keeps_to_top_k(load, tmp_path, case):
    service, inputs, labels = load_case(load, case, tmp_path), CASES[case].inputs, CASES[case].parameters
    best, _ = service.ask(inputs, **labels)
    assert service.ask(inputs, top_k=1, **labels) == close_to([best])
    assert service.ask([inputs], top_k=1, **labels) == close_to([[best]])


def test_routes_for_generation_follow_or_refuse_each_field(tmp_path):
    with client_for("text-generation", CASES["text-generation"], tmp_path) as client:
        for path in ("/generate", "/"):
            call = {"inputs": "Once", "max_new_tokens": 2, "details": True}
            assert '"generated_tokens":2' in client.request("POST", path, call).text
        assert "no field 'max_tokens'" in refused(client, "/generate", {"inputs": "Once", "max_tokens": 2})
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
        harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "min_tokens": 0, "echo": False, "audio": None}
        for path, call in [
            ("/v1/chat/completions", chat),
            ("/invocations", chat),
            ("/v1/completions", {"prompt": "a"}),
        ]:
            assert client.request("POST", path, call | harmless).status_code == 200
            for name, value in {
                "use_beam_search": True,
                "allowed_token_ids": [5],
                "skip_special_tokens": False,
            }.items():
                assert name in refused(client, path, call | {name: value})


def test_a_drawing_on_a_clear_ground_is_seen_on_white(load, tmp_path):
    clear, white = Image.new("RGBA", (32, 32)), Image.new("RGB", (32, 32), "white")
    for image in (clear, white):
        image.paste("black", (8, 8, 16, 24))
    service = load_case(load, "image-classification", tmp_path)
    expected = close_to(reference.pipeline("image-classification", tmp_path)(white), 1e-5)
    np.save(array := io.BytesIO(), np.asarray(clear))
    assert service.ask(in_base64(clear)) == expected
    assert json.loads(service.send(array.getvalue(), "application/x-npy").body) == expected
    script = "import io, PIL.Image\ndef input_fn(body, content_type): return PIL.Image.open(io.BytesIO(body))"
    opened = load_case(load, "image-classification", models.with_script(tmp_path, script))
    assert json.loads(opened.send(file_of(clear), "image/png").body) == expected


def test_an_english_only_whisper_takes_english_and_no_other_language(tmp_path):
    CASES["automatic-speech-recognition, Whisper"].save(tmp_path)
    config = json.loads((tmp_path / "generation_config.json").read_text())
    config = {name: value for name, value in config.items() if name not in ("lang_to_id", "task_to_id")}
    english = {"is_multilingual": False, "forced_decoder_ids": None, "max_new_tokens": 3, "num_beams": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(config | english))

    def form(path, language):
        parts = {'file"; filename="a.wav': tone(), "language": language.encode(), "response_format": b"verbose_json"}
        head = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
        body = b"".join(head % (name.encode(), value) for name, value in parts.items()) + b"--b--\r\n"
        return client.request(
            "POST", f"/v1/audio/{path}", body, headers={"content-type": "multipart/form-data; boundary=b"}
        )

    with Client(tmp_path, engine="torch", parameters={"max_new_tokens": 3}) as client:
        expected = client.invoke({"inputs": SOUND}).json()
        for options in ({"language": "en"}, {"generate_kwargs": {"language": "English", "task": "transcribe"}}):
            assert client.invoke({"inputs": SOUND, "parameters": options}).json() == expected
        assert form("transcriptions", "en").json()["language"] == "en"
        assert "only English" in form("transcriptions", "de").text
        assert "only transcribes" in form("translations", "en").text
