import json

import pytest

from tests.support import reference
from tests.support.models import SENTIMENT, from_hub, tiny, with_script
from tests.support.services import close_to, load_service, request

pytestmark = pytest.mark.both_transformers

TEXTS = ["A fine evening.", "", "The lift was broken and the stairs were filthy. " * 12, "Très bien, merci 😀"]
LONG = "The queue did not move at all. " * 200


@pytest.fixture(scope="module")
def service():
    return load_service(from_hub(SENTIMENT))


@pytest.fixture(scope="module")
def original():
    return reference.pipeline("text-classification", from_hub(SENTIMENT))


def test_it_runs_on_the_compiled_engine(service):
    assert service.description.engine == "onnx, fp32, without padding"


@pytest.mark.parametrize("parameters", [{}, {"top_k": None}, {"top_k": 1}, {"function_to_apply": "none"}])
@pytest.mark.parametrize("inputs", [TEXTS[0], TEXTS, {"text": "Good.", "text_pair": "Bad."}])
def test_answers_equal_the_pipelines(service, original, inputs, parameters):
    assert service.ask(inputs, **parameters) == close_to(original(inputs, **parameters))


def test_the_old_spelling_for_all_scores_keeps_its_shape(service):
    (scores,) = service.ask(TEXTS[0], return_all_scores=True)
    assert [score["label"] for score in scores] == ["NEGATIVE", "POSITIVE"]


def test_bad_requests_cost_their_batch_mates_nothing(service, original):
    bodies = [{"inputs": TEXTS[0]}, {"inputs": 7}, "{", {"inputs": "\ud83d"}, {"inputs": TEXTS[2]}]
    responses = service.handle([request(body) for body in bodies])
    assert [response.status for response in responses] == [200, 400, 400, 400, 200]
    assert json.loads(responses[4].body) == close_to(original(TEXTS[2]))


def test_a_long_text_is_truncated_only_if_that_is_asked_for(service, original):
    bodies = [{"inputs": LONG, "parameters": {"truncation": True}}, {"inputs": "x" * 3000}]
    cut, whole = service.handle(list(map(request, bodies)))
    assert json.loads(cut.body) == close_to(original(LONG, truncation=True))
    assert cut.headers["x-input-truncated"] == "true"
    assert (whole.status, "x-input-truncated" in whole.headers) == (200, False)
    assert "1602 tokens, and the model reads 512" in service.refusal(LONG)
    assert service.ask(LONG, truncation=True, max_length=9) == close_to(original(LONG, truncation=True, max_length=9))


@pytest.mark.parametrize("parameters", [{"top_k": "2"}, {"max_length": -1}, {"function_to_apply": "median"}])
def test_a_bad_parameter_is_named(service, parameters):
    assert next(iter(parameters)) in service.refusal("text", **parameters)


def test_csv_in_and_out(service):
    rows = service.send("id;Text\n1;Lovely\n2;Awful\n", "text/csv", accept="text/csv").body.decode().splitlines()
    assert [row.split(",")[0] for row in rows] == ["label", "POSITIVE", "NEGATIVE"]


def test_a_pipeline_from_load_fn_is_batched_and_compiled(load, tmp_path, original):
    source = """
        from transformers import pipeline
        def model_fn(model_dir): return pipeline("sentiment-analysis", model_dir, top_k=None)
    """
    service = load(with_script(tmp_path, source, from_hub(SENTIMENT)))
    assert (service.description.engine, service.description.mode.batches) == ("onnx, fp32, without padding", True)
    assert service.ask(TEXTS[0]) == close_to([original(TEXTS[0], top_k=None)])


def test_zero_shot_equals_the_pipeline(load, tmp_path):
    labels = {"contradiction": 0, "neutral": 1, "entailment": 2}
    tiny("BertForSequenceClassification", tmp_path, label2id=labels, id2label=dict(enumerate(labels)))
    service = load(tmp_path, HF_TASK="zero-shot-classification")
    original = reference.pipeline("zero-shot-classification", tmp_path)
    for parameters in ({"candidate_labels": "tea, rail travel"}, {"candidate_labels": ["a", "b"], "multi_label": True}):
        assert service.ask([TEXTS[0], TEXTS[3]], **parameters) == close_to(original([TEXTS[0], TEXTS[3]], **parameters))
    assert "candidate_labels" in service.refusal(TEXTS[0])
