"""For each task: Hugging Face's own client gets the type that it documents, and /openapi.json is true."""

import base64
import inspect
import wave
from io import BytesIO

import httpx
import huggingface_hub as hub
import jsonschema
import numpy as np
import pytest
import transformers
from PIL import Image

from tests.support import every_task
from tests.support.clients import call_as_described, client_for, on_a_socket
from tests.support.every_task import SHORT, Case

pytestmark = pytest.mark.both_transformers

PICTURE, SOUND = base64.b64decode(every_task.IMAGE), base64.b64decode(every_task.SOUND)
TINY_PICTURE = {"num_inference_steps": 1, "width": 16, "height": 8}
CASES = every_task.CASES | {
    "text2text-generation": every_task.CASES["summarization"],
    "translation_en_to_de": every_task.CASES["summarization"],
    "sentence-similarity": Case(every_task.bert("Model"), {"source_sentence": "a", "sentences": ["b"]}),
    "text-to-image": Case(every_task.diffusion, "a kite", TINY_PICTURE),
    "image-to-image": Case(every_task.upscaler, every_task.IMAGE),
}
WITHOUT_A_METHOD = {
    *("text-ranking", "image-feature-extraction", "zero-shot-audio-classification", "zero-shot-object-detection"),
    *("mask-generation", "depth-estimation", "keypoint-matching", "video-classification"),
}


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    if request.param == "table-question-answering" and transformers.__version__.startswith("4."):
        pytest.skip("this version's TAPAS tokenizer does not work with pandas 3")
    with client_for(request.param, CASES[request.param], tmp_path_factory.mktemp("case")) as client:
        yield request.param.partition(",")[0], CASES[request.param], client


def fields(answers, kind, *names):
    """The named fields of each answer, which must be of this class."""
    assert isinstance(answers, list) and answers and {type(one) for one in answers} == {kind}
    return [{name: getattr(one, name) for name in names} for one in answers]


def only(answers, *names):
    return [{name: one[name] for name in names} for one in answers]


class Methods:
    """For each task, its methods give what /invocations does. `ask` calls that."""

    def text_classification(client, ask):
        for options in ({}, {"top_k": 1, "function_to_apply": "none"}):
            answers = client.text_classification("Hi", **options)
            expected = ask("Hi", **{"top_k": None} | options)
            assert fields(answers, hub.TextClassificationOutputElement, "label", "score") == expected

    def zero_shot_classification(client, ask):
        answers = client.zero_shot_classification("Hi", ["tea", "rain"], hypothesis_template="Of {}.")
        expected = ask("Hi", candidate_labels=["tea", "rain"], hypothesis_template="Of {}.")
        rows = fields(answers, hub.ZeroShotClassificationOutputElement, "label", "score")
        assert [tuple(row.values()) for row in rows] == list(zip(expected["labels"], expected["scores"], strict=True))

    def token_classification(client, ask):
        for strategy, name in [(None, "entity_group"), ("none", "entity")]:
            answers = client.token_classification("Ada lives in Oslo.", aggregation_strategy=strategy)
            expected = ask("Ada lives in Oslo.", aggregation_strategy=strategy or "simple")
            names = name, "word", "start", "end", "score"
            assert fields(answers, hub.TokenClassificationOutputElement, *names) == only(expected, *names)

    def question_answering(client, ask):
        answer, names = client.question_answering("Who?", "Ada did it."), ("answer", "score", "start", "end")
        expected = ask({"question": "Who?", "context": "Ada did it."})
        assert fields([answer], hub.QuestionAnsweringOutputElement, *names) == [expected]
        assert len(client.question_answering("Who?", "Ada did it.", top_k=2)) == 2

    def fill_mask(client, ask):
        answers, names = client.fill_mask("A [MASK].", top_k=2), ("score", "token", "token_str", "sequence")
        assert fields(answers, hub.FillMaskOutputElement, *names) == ask("A [MASK].", top_k=2)

    def feature_extraction(client, ask):
        assert client.feature_extraction("Hi", truncate=True).tolist() == ask("Hi")

    def sentence_embeddings(client, ask):
        assert client.feature_extraction("Hi").tolist() == ask("Hi")["embeddings"]
        options = {"normalize": True, "truncate": True, "truncation_direction": "right"}
        if "dimensions" in inspect.signature(client.feature_extraction).parameters:  # not beside transformers 4
            options |= {"dimensions": 4, "encoding_format": "float"}
        vectors = client.feature_extraction(["Hi", "Good day"], **options)
        assert vectors.shape == (2, options.get("dimensions", 32))
        assert np.linalg.norm(vectors, axis=1).round(4).tolist() == [1, 1]
        with pytest.raises(hub.errors.HfHubHTTPError, match="Shorten it"):
            client.feature_extraction("word " * 200, truncate=False)
        Methods.sentence_similarity(client, ask)

    def sentence_similarity(client, ask):
        expected = ask({"source_sentence": "a", "sentences": ["b", "c"]})["similarities"]
        assert client.sentence_similarity("a", ["b", "c"]) == expected

    def text_generation(client, ask):
        expected = ask("Once", do_sample=False, return_full_text=False, **SHORT)[0]["generated_text"]
        assert client.text_generation("Once", **SHORT) == expected
        chat = client.chat_completion([{"role": "user", "content": "Hi"}], max_tokens=2)
        assert (type(chat), chat.usage.completion_tokens) == (hub.ChatCompletionOutput, 2)

    def text2text_generation(client, ask):
        expected = ask("Once", num_beams=1, **SHORT)[0]["generated_text"]
        assert client.text_generation("Once", **SHORT) == expected
        assert client.summarization("Once", generate_parameters=SHORT).summary_text == expected
        assert client.translation("Once", generate_parameters=SHORT).translation_text == expected

    def summarization(client, ask):
        answer = client.summarization("Once", generate_parameters=SHORT, truncation="longest_first")
        assert fields([answer], hub.SummarizationOutput, "summary_text") == ask("Once", **SHORT)

    def translation_en_to_de(client, ask):
        answer = client.translation("Once", generate_parameters=SHORT)
        assert fields([answer], hub.TranslationOutput, "translation_text") == ask("Once", **SHORT)

    def table_question_answering(client, ask):
        answer = client.table_question_answering({"name": ["Ada", "Bo"]}, "Who?", model=client.model)
        expected = ask({"query": "Who?", "table": {"name": ["Ada", "Bo"]}})
        assert fields([answer], hub.TableQuestionAnsweringOutputElement, *expected) == [expected]

    def text_to_audio(client, ask):
        with wave.open(BytesIO(client.text_to_speech("Hello"))) as sound:
            assert (sound.getframerate(), sound.getnframes() > 0) == (ask("Hello")["sampling_rate"], True)
        with pytest.raises(hub.errors.HfHubHTTPError, match="generate_kwargs"):  # this model has no `generate`
            client.text_to_speech("Hello", temperature=0.5)

    def text_to_image(client, ask):
        image = client.text_to_image("a kite", seed=1, **TINY_PICTURE)
        assert image.tobytes() == Image.open(BytesIO(base64.b64decode(ask("a kite", seed=1, **TINY_PICTURE)))).tobytes()

    def image_to_image(client, ask):
        assert client.image_to_image(PICTURE).size == (64, 64)

    def image_classification(client, ask):
        for options in ({}, {"top_k": 1}):  # a file as the body, and then in JSON
            answers, expected = client.image_classification(PICTURE, **options), ask(every_task.IMAGE, **options)
            assert fields(answers, hub.ImageClassificationOutputElement, "label", "score") == expected

    def zero_shot_image_classification(client, ask):
        answers = client.zero_shot_image_classification(PICTURE, ["tea", "rain"])
        expected = ask(every_task.IMAGE, candidate_labels=["tea", "rain"])
        assert fields(answers, hub.ZeroShotImageClassificationOutputElement, "label", "score") == expected

    def image_to_text(client, ask):
        answer = client.image_to_text(PICTURE)
        assert fields([answer], hub.ImageToTextOutput, "generated_text") == ask(every_task.IMAGE)

    def visual_question_answering(client, ask):
        answers = client.visual_question_answering(PICTURE, "What?", top_k=2)
        expected = ask({"image": every_task.IMAGE, "question": "What?"}, top_k=2)
        assert fields(answers, hub.VisualQuestionAnsweringOutputElement, "answer", "score") == expected

    def audio_classification(client, ask):
        answers = client.audio_classification(SOUND)
        assert fields(answers, hub.AudioClassificationOutputElement, "label", "score") == ask(every_task.SOUND)

    def automatic_speech_recognition(client, ask):
        short = SHORT | {"num_beams": 1}
        answer = client.automatic_speech_recognition(SOUND, extra_body={"generation_parameters": short})
        expected = ask(every_task.SOUND, generate_kwargs=short)
        assert fields([answer], hub.AutomaticSpeechRecognitionOutput, "text") == [expected]

    def object_detection(client, ask):
        answers, expected = client.object_detection(PICTURE, threshold=0), ask(every_task.IMAGE, threshold=0)
        assert fields(answers, hub.ObjectDetectionOutputElement, "label", "score", "box") == expected

    def image_segmentation(client, ask):
        rows = fields(client.image_segmentation(PICTURE), hub.ImageSegmentationOutputElement, "label", "mask")
        assert only(rows, "label") == only(ask(every_task.IMAGE), "label")
        assert {row["mask"].size for row in rows} == {Image.open(BytesIO(PICTURE)).size}

    def document_question_answering(client, ask):
        words = [["Total", [10, 10, 90, 30]], ["12", [100, 10, 130, 30]]]
        answers = client.document_question_answering(PICTURE, "Total?", word_boxes=words)
        expected = ask({"image": every_task.IMAGE, "question": "Total?", "word_boxes": words})
        assert fields(answers, hub.DocumentQuestionAnsweringOutputElement, *expected[0]) == expected

    def image_text_to_text(client, ask):
        text, url = {"type": "text", "text": "What?"}, f"data:image/png;base64,{every_task.IMAGE}"
        chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}]
        answer = client.chat_completion(chat, max_tokens=3, temperature=0, seed=1, stop=["never"])
        chat = [{"role": "user", "content": [{"type": "image", "image": url}, text]}]
        expected = ask(chat, generate_kwargs=SHORT | {"do_sample": False})
        assert answer.choices[0].message.content == expected[0]["generated_text"][-1]["content"] != ""
        assert answer.usage.completion_tokens == 3

    any_to_any = image_text_to_text


def test_hugging_faces_client_gets_the_documented_type(served):
    task, _, client = served
    check = getattr(Methods, task.replace("-", "_"), None)
    assert (check is None) == (task in WITHOUT_A_METHOD)

    def ask(inputs, **parameters):
        """Through the socket too, so that one thread computes both answers. Another may round them differently."""
        body = {"inputs": inputs, "parameters": parameters}
        response = httpx.post(f"{url}/invocations", json=body, timeout=120, trust_env=False)
        assert response.status_code == 200, response.text
        return response.json()

    with on_a_socket(client) as url:
        theirs = hub.InferenceClient(url, provider="hf-inference", token="none")
        assert (theirs.health_check(), theirs.get_endpoint_info()["task"]) == (True, task)
        if check:
            check(theirs, ask)


def test_the_openapi_document_is_true(served):
    task, case, client = served
    call_as_described(client, "/invocations", {"inputs": case.inputs, "parameters": case.parameters})
    if task != "text-ranking" and not task.startswith("sentence-sim"):  # which have their lists inside
        call_as_described(client, "/invocations", {"inputs": [case.inputs] * 2, "parameters": case.parameters})
    document = client.request("GET", "/openapi.json").json()
    operation = document["paths"]["/invocations"]["post"]
    described = operation["requestBody"]["content"]["application/json"]
    if example := described.get("example"):
        call_as_described(
            client, "/invocations", example | {"parameters": example.get("parameters", {}) | case.parameters}
        )
    answer = operation["responses"]["200"]["content"]["application/json"]["schema"]
    for schema, wrong in [(described["schema"], {"inputs": 7}), (answer, {"unheard_of": 1})]:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema | {"components": document["components"]})
