"""Batched on an engine, each task gives what its pipeline gives for one input at a time."""

import json

import numpy as np
import pytest
import transformers

from tests.support import models, reference
from tests.support.media import file_of, in_base64, picture
from tests.support.services import close_to, load_service, request

pytestmark = pytest.mark.both_transformers

TEXTS = ["A [MASK] day.", "The ferry was [MASK] again, and nobody on the quay in Oslo could say why.", "[MASK]"]
KEY = {"question": "Where is the ladder?", "context": "The ladder is in the garden shed, behind the mower."}
FILLER = "Rain fell on the valley for most of that week. " * 90


@pytest.mark.parametrize(
    ("head", "task", "parameters"),
    [
        ("ForTokenClassification", "token-classification", {}),
        ("ForTokenClassification", "token-classification", {"aggregation_strategy": "max"}),
        ("ForMaskedLM", "fill-mask", {"top_k": 2}),
        ("ForMaskedLM", "fill-mask", {"targets": ["fine", "late"]}),
        ("Model", "feature-extraction", {}),
    ],
)
def test_text_tasks(load, tmp_path, head, task, parameters):
    models.tiny("Bert" + head, tmp_path)
    service, stock = load(tmp_path), reference.pipeline(task, tmp_path)
    assert (service.description.task, service.description.mode.batches) == (task, True)
    bodies = [{"inputs": inputs, "parameters": parameters} for inputs in [*TEXTS, TEXTS, 7]]
    *answers, refused = service.handle([request(body) for body in bodies])
    assert [json.loads(one.body) for one in answers] == close_to([stock(one, **parameters) for one in [*TEXTS, TEXTS]])
    assert refused.status == 400


def test_token_classification_numbers_every_token_of_a_long_text(load, tmp_path):
    models.tiny("BertForTokenClassification", tmp_path)
    tokens = models.tokenizer().tokenize(FILLER)
    found = load(tmp_path).ask(FILLER)
    assert [(one["index"], one["word"]) for one in found] == list(enumerate(tokens, start=1))


def test_fill_mask_needs_a_mask(load, tmp_path):
    models.tiny("BertForMaskedLM", tmp_path)
    service = load(tmp_path)
    assert "no [MASK]" in service.refusal("Nothing is missing.")
    assert "first 130 tokens" in service.refusal(FILLER + "[MASK]", truncation=True)


@pytest.fixture(scope="module")
def questions():
    return load_service(models.from_hub(models.QUESTIONS))


@pytest.mark.slow
def test_an_answer_is_found_in_any_window(questions):
    for context in (KEY["context"] + FILLER, FILLER + KEY["context"] + FILLER):
        answer = questions.ask(KEY | {"context": context})
        assert "garden shed" in answer["answer"] == context[answer["start"] : answer["end"]]


def test_question_answering_keeps_the_scores_of_4_57(questions):
    """On 4.57 this runs the stock pipeline, so passing on both versions shows that ours equals it."""
    answers = questions.ask(KEY, top_k=3, handle_impossible_answer=True)
    assert [(answer["answer"], answer["score"]) for answer in answers] == [tuple(pair) for pair in close_to(SCORES)]


SCORES = [("in the garden shed", 0.3714), ("the garden shed", 0.27), ("garden shed", 0.191)]


def test_bad_questions(questions):
    assert '"context" is empty' in questions.refusal(KEY | {"context": " "})
    assert "Shorten the question" in questions.refusal({"question": FILLER, "context": FILLER})
    assert "max_seq_len" in questions.refusal(KEY, max_seq_len=9999)
    assert "doc_stride" in questions.refusal(KEY, doc_stride=10**30)


def test_a_script_can_use_the_dropped_pipeline(questions):
    pipeline = transformers.pipeline("question-answering", str(models.from_hub(models.QUESTIONS)))
    assert pipeline(**KEY) == pipeline(KEY) == close_to(questions.ask(KEY))
    several = [KEY, KEY | {"context": FILLER + KEY["context"]}]
    assert pipeline(several, batch_size=2) == close_to(questions.ask(several))


@pytest.mark.parametrize(
    ("name", "task"), [("ViTForImageClassification", "image-classification"), ("ViTModel", "image-feature-extraction")]
)
@pytest.mark.slow
def test_image_encoders(load, tmp_path, name, task):
    models.tiny(name, image_size=32, patch_size=16, num_labels=7).save_pretrained(tmp_path)
    models.save_image_processor(tmp_path)
    service, stock = load(tmp_path), reference.pipeline(task, tmp_path)
    assert (service.description.task, service.description.engine) == (task, "onnx, fp32")
    requests = [
        request(file_of(picture(0)), "image/jpeg"),
        request(file_of(picture(1)), "application/octet-stream"),
        request({"inputs": in_base64(picture(2))}),
        request({"inputs": [in_base64(picture(3))]}),
    ]
    expected = [stock(picture(0)), stock(picture(1)), stock(picture(2)), stock([picture(3)])]
    assert [json.loads(response.body) for response in service.handle(requests)] == close_to(expected)
    picture().save(tmp_path / "a.png")
    assert "paths are never opened" in service.refusal(str(tmp_path / "a.png"))


def test_embeddings_equal_sentence_transformers(load):
    from sentence_transformers import SentenceTransformer

    folder, texts = models.from_hub(models.EMBEDDINGS), [*TEXTS, "", FILLER]
    service, stock = load(folder), reference.Kept(SentenceTransformer, str(folder))
    vectors = stock.encode(texts)
    assert service.ask(texts) == close_to({"embeddings": vectors}, 1e-4)
    similarities = service.ask({"source_sentence": texts[0], "sentences": texts[1:]})["similarities"]
    assert similarities == close_to(stock.similarity(vectors[:1], vectors[1:])[0])
    assert len(service.send("text\na\nb\n", "text/csv", accept="text/csv").body.splitlines()) == 3
    assert service.send({"inputs": texts}, accept="application/x-npy").body.startswith(b"\x93NUMPY")


@pytest.mark.parametrize("mode", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_every_pooling_with_a_prompt_and_a_dense_layer(load, tmp_path, mode):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    models.tiny("BertModel", tmp_path / "encoder")
    steps = [
        Transformer(str(tmp_path / "encoder"), max_seq_length=20),
        Pooling(32, mode, include_prompt=False),
        Dense(32, 8),
    ]
    stock = SentenceTransformer(modules=steps, prompts={"query": "find this: "}, default_prompt_name="query")
    stock.save(str(tmp_path / "saved"), create_model_card=False)
    assert load(tmp_path / "saved").ask(TEXTS)["embeddings"] == close_to(reference.copy_of(stock).encode(TEXTS))


@pytest.mark.parametrize("is_real", [True, False])
def test_ranking_equals_sentence_transformers(load, tmp_path, is_real):
    from sentence_transformers import CrossEncoder

    models.tiny("BertForSequenceClassification", tmp_path, num_labels=1)
    folder, texts = models.from_hub(models.RANKING) if is_real else tmp_path, [FILLER, KEY["context"], "No."]
    scores = reference.Kept(CrossEncoder, str(folder)).predict([(KEY["question"], text) for text in texts])
    expected = [{"index": int(index), "score": float(scores[index])} for index in np.argsort(-scores)]
    assert load(folder, HF_TASK="sentence-ranking").ask({"query": KEY["question"], "texts": texts}) == close_to(
        expected
    )
