"""A text over the model's limit is read whole, refused, or truncated as its library would; and the caller is told."""

import json

import numpy as np
import pytest
import sentence_transformers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.tasks.text.long_texts import Windows
from sagemaker_hf_inference.testing import Client
from tests.support import models, reference
from tests.support.every_task import CASES, IMAGE, TEMPLATE, load_case
from tests.support.faulty_folders import edit_json
from tests.support.services import close_to

pytestmark = pytest.mark.both_transformers

ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
LONG = "The ferry was late again. " * 40 + "Bees make honey in summer. " * 30  # 420 tokens
LABELS = {"candidate_labels": ["tea", "rain on the roof", "bees"]}


def windows_of(text, limit=130, others=(), prompt="", tokenizer=None):
    return Windows(tokenizer or models.tokenizer(), limit, Budget(Settings()), prompt).of_text(text, others)


def combine(how, values):
    return {"mean": np.mean, "max": np.max}[how](values, axis=0)


def truncated(response):
    assert response.status == 200, response.body
    assert (ATTRIBUTES in response.headers) == ("x-input-truncated" in response.headers)
    return response.headers.get(ATTRIBUTES)


@pytest.mark.parametrize("case", ["text-classification", "feature-extraction", "fill-mask"])
def test_what_the_pipeline_would_not_truncate_is_refused_until_that_is_asked_for(load, tmp_path, case):
    service, text = load_case(load, case, tmp_path), f"[MASK] {LONG}"
    message = service.refusal(["[MASK]", text])
    assert message.startswith("Input 1: A text has 423 tokens, and the model reads 130.")
    assert ('"truncation": true' in message, "long_text" in message) == (True, case == "text-classification")
    start = models.tokenizer().decode(models.tokenizer()(text, add_special_tokens=False).input_ids[:128])
    expected = close_to(service.ask(start))
    assert service.ask(text, truncation=True) == expected
    assert "423 tokens" in service.refusal(text, max_length=1000) + service.refusal(text, truncation=None)
    by_default = load_case(load, case, tmp_path, SAGEMAKER_HF_PARAMETERS='{"truncation": true}')
    assert by_default.ask(text) == expected
    assert truncated(by_default.send({"inputs": [text, "[MASK]", text]})) == "truncated_inputs=0,2"
    assert "423 tokens" in by_default.refusal(text, truncation=False)


@pytest.mark.parametrize(
    ("case", "inputs", "parameters", "places"),
    [
        ("zero-shot-classification", ["a", LONG], {}, "1"),
        ("sentence-embeddings", [LONG, "a", LONG], {}, "0,2"),
        ("sentence-embeddings", {"source_sentence": "a", "sentences": ["b", LONG]}, {}, "2"),
        ("text-ranking", {"query": "a", "texts": ["b", LONG]}, {}, "1"),
        ("text-classification", LONG, {"truncation_side": "left"}, "0"),
        ("text-classification", ["a", "a b c d"], {"max_length": 4}, "1"),
        ("token-classification", LONG, {"truncation": True}, None),
        ("summarization", ["a", LONG * 2], {"truncation": True}, "1"),
        ("summarization", LONG * 2, {}, None),
        ("text-generation", ["a b", "a b c d e f"], {"truncate": 5}, "1"),
        ("text-generation", ["a b", "a b c d e f"], {"max_length": 5}, "1"),
        ("text-generation", ["a b", LONG], {"handle_long_generation": "hole"}, "1"),
        ("visual-question-answering", {"image": IMAGE, "question": LONG}, {"truncation": True, "top_k": 1}, "0"),
        ("table-question-answering", {"query": "Who?", "table": {"name": ["Ada Berg of Oslo"] * 200}}, {}, "0"),
        ("table-question-answering", {"query": "Who?", "table": [{"name": "Ada Berg of Oslo"}] * 20}, {}, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_inputs_that_were_truncated_are_named(load, tmp_path, case, inputs, parameters, places):
    if case == "table-question-answering" and transformers.__version__.startswith("4."):
        pytest.skip("this version's TAPAS tokenizer does not work with pandas 3")
    CASES[case].save(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=40 if case.startswith("visual") else 512)
    service = load(tmp_path, HF_TASK=case, SAGEMAKER_HF_ENGINE="torch")
    response = service.send({"inputs": inputs, "parameters": CASES[case].parameters | parameters})
    assert truncated(response) == (places and f"truncated_inputs={places}")


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("trace=7f", "trace=7f;truncated_inputs=1"),
        ('{"trace": 7}', '{"trace":7,"truncated_inputs":"1"}'),
        ("x" * 1020, "x" * 1020),
    ],
    ids=["pairs", "json", "full"],
)
def test_a_scripts_own_attributes_stay(load, tmp_path, own, expected):
    script = f"""
        def postprocess_fn(prediction, accept, context):
            context.set_response_header(0, "X-Amzn-SageMaker-Custom-Attributes", {own!r})
            return prediction
    """
    service = load_case(load, "sentence-embeddings", models.with_script(tmp_path, script))
    assert truncated(service.send({"inputs": ["a", LONG]})) == expected


def test_rows_lines_and_the_inputs_of_other_protocols_are_named_too(tmp_path):
    CASES["text-classification"].save(tmp_path)
    with Client(tmp_path, engine="torch", parameters={"truncation": True, "max_length": 4}) as client:
        texts = ["a", "a b c", "a", "a b c"]
        lines = "".join(json.dumps({"inputs": ["a", text]}) + "\n" for text in texts)
        tensor = {"name": "TEXT", "datatype": "BYTES", "shape": [4], "data": texts}
        for response in (
            client.invoke("\n".join(["text", *texts]), content_type="text/csv"),
            client.invoke(lines, content_type="application/jsonlines"),
            client.request("POST", "/v2/models/model/infer", {"inputs": [tensor]}),
            client.request("POST", "/v1/models/model:predict", {"instances": texts}),
            client.request("POST", "/predict", {"inputs": [[text] for text in texts]}),
        ):
            assert response.headers[ATTRIBUTES] == "truncated_inputs=1,3"
        *listed, last = client.invoke({"inputs": ["a b c"] * 400}).headers[ATTRIBUTES].split(",")
        assert (listed[1:], last) == (list(map(str, range(1, len(listed)))), "...")
        assert 1015 < len(",".join([*listed, last])) <= 1024


@pytest.fixture(scope="module", params=[models.EMBEDDINGS, models.GENERATION, models.SEQ2SEQ])
def words(request):
    return transformers.AutoTokenizer.from_pretrained(models.from_hub(request.param))


@settings(max_examples=25)
@given(
    parts=st.lists(
        st.sampled_from(["ferry ", "unaffordability", "😀", "日本語", "\n\n", ", "]), min_size=50, max_size=300
    )
)
def test_windows_fit_and_leave_nothing_out(words, parts):
    text = "".join(f"{part}{number} " if number % 3 else part for number, part in enumerate(parts)) + " end"
    windows = windows_of(text, 40, ["a query"], "find: ", words)
    assert max(len(words("find: " + window, "a query").input_ids) for window in windows) <= 40
    read, start = set(), 0
    for window in windows:
        start = text.index(window, start)
        read.update(range(start, start + len(window)))
    assert not "".join(text[at] for at in range(len(text)) if at not in read).strip()


@pytest.mark.parametrize("how", ["mean", "max"])
def test_classification_combines_the_pipelines_scores_for_each_window(load, tmp_path, how):
    service = load_case(load, "text-classification", tmp_path, SAGEMAKER_HF_PARAMETERS=json.dumps({"long_text": how}))
    stock = reference.pipeline("text-classification", tmp_path, top_k=None)

    def expected(rows):
        by_label = [sorted(window, key=lambda one: one["label"]) for window in stock(rows)]
        scores = combine(how, [[one["score"] for one in window] for window in by_label])
        return [{"label": f"LABEL_{n}", "score": float(scores[n])} for n in np.argsort(-scores)]

    assert len(windows := windows_of(LONG)) == 5
    assert service.ask(LONG, top_k=None) == close_to(expected(windows), 1e-5)
    assert service.ask([LONG, "Fine."]) == close_to([expected(windows)[0], expected(["Fine."])[0]], 1e-5)
    pairs = [{"text": "Who?", "text_pair": window} for window in windows_of(LONG, others=["Who?"])]
    assert service.ask({"text": "Who?", "text_pair": LONG}, top_k=2) == close_to(expected(pairs), 1e-5)
    assert service.ask(LONG, top_k=2, max_length=50) == close_to(expected(windows_of(LONG, 50)), 1e-5)
    assert truncated(service.send({"inputs": LONG})) is None
    assert truncated(service.send({"inputs": LONG, "parameters": {"truncation": True}})) == "truncated_inputs=0"


def test_what_stands_at_the_end_of_a_long_text_counts(load):
    service = load(models.from_hub(models.SENTIMENT), SAGEMAKER_HF_ENGINE="torch")
    text = "A lovely, warm and funny film. " * 12 + "It was awful, a dreadful and boring waste of time. " * 4

    def negative(**parameters):
        scores = service.ask(text, top_k=None, max_length=40, **parameters)
        return next(one["score"] for one in scores if one["label"] == "NEGATIVE")

    assert negative(truncation=True) < 0.01 < negative(long_text="mean") < 0.99 < negative(long_text="max")


@pytest.mark.parametrize(("how", "multi_label"), [("mean", False), ("max", True)])
def test_zero_shot_combines_the_pipelines_scores_for_each_window(load, tmp_path, how, multi_label):
    service = load_case(load, "zero-shot-classification", tmp_path)
    stock, labels = reference.pipeline("zero-shot-classification", tmp_path), LABELS["candidate_labels"]
    windows = windows_of(LONG, others=[f"This example is {label}." for label in labels])
    answers = stock(windows, multi_label=multi_label, **LABELS)
    scores = combine(how, [[one["scores"][one["labels"].index(label)] for label in labels] for one in answers])
    best = np.argsort(-scores)[:2]
    expected = {"sequence": LONG, "labels": [labels[n] for n in best], "scores": scores[best]}
    assert service.ask(LONG, long_text=how, multi_label=multi_label, top_k=2, **LABELS) == close_to(expected, 1e-5)


def saved_embedder(folder, in_library):
    """MiniLM's folder with a prompt. A setting that we do not know sends it to the library."""
    model = sentence_transformers.SentenceTransformer(str(models.from_hub(models.EMBEDDINGS)), prompts={"a": "find: "})
    model.max_seq_length = 130
    model.save(str(folder))
    edit_json(folder / "config_sentence_transformers.json", newer_setting=in_library)
    return reference.copy_of(model)


@pytest.mark.parametrize("in_library", [False, True])
def test_embeddings_combine_the_librarys_vectors_for_each_window(load, tmp_path, in_library):
    model = saved_embedder(tmp_path, in_library)
    service = load(tmp_path, SAGEMAKER_HF_ENGINE="torch")
    assert service.description.mode.batches != in_library
    vectors = model.encode(windows_of(LONG, prompt="find: "), prompt_name="a")
    for how in ("mean", "max"):
        whole = combine(how, vectors)
        expected = [model.encode("Fine.", prompt_name="a"), whole / np.linalg.norm(whole)]
        response = service.send({"inputs": ["Fine.", LONG], "parameters": {"long_text": how, "prompt_name": "a"}})
        assert (json.loads(response.body), truncated(response)) == ({"embeddings": close_to(expected, 1e-4)}, None)
    assert "long_text" in service.refusal(LONG, truncation=False)


@pytest.mark.parametrize("activation", ["Identity", "Tanh"])  # only the library runs the second
def test_ranking_combines_the_librarys_scores_for_each_window(load, tmp_path, activation):
    models.tiny("BertForSequenceClassification", tmp_path, num_labels=1)
    edit_json(tmp_path / "config.json", sentence_transformers={"activation_fn": f"torch.nn.{activation}"})
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=130)
    service = load(tmp_path, HF_TASK="text-ranking", SAGEMAKER_HF_ENGINE="torch")
    model = reference.Kept(sentence_transformers.CrossEncoder, str(tmp_path))
    scores = model.predict([("Who?", window) for window in windows_of(LONG, others=["Who?"])])
    for how in ("mean", "max"):
        answer = service.ask({"query": "Who?", "texts": [LONG]}, long_text=how)
        assert answer == close_to([{"index": 0, "score": combine(how, scores)}], 1e-4)
    assert "every window repeats" in service.refusal({"query": LONG, "texts": [LONG]}, long_text="max")


def test_windows_leave_room_for_a_chat_template(load, tmp_path):
    CASES["text-ranking"].save(tmp_path)
    edit_json(tmp_path / "config.json", sentence_transformers={"activation_fn": "torch.nn.Tanh"})
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=130)
    (tmp_path / "chat_template.jinja").write_text("Judge these. " * 9 + TEMPLATE)
    service = load(tmp_path, HF_TASK="text-ranking", SAGEMAKER_HF_ENGINE="torch")
    ranks = service.ask({"query": "Who?", "texts": [f"{LONG} yes", f"{LONG} no"]}, long_text="mean")
    assert ranks[0]["score"] > ranks[1]["score"] + 1e-5


@pytest.mark.parametrize(
    ("variable", "value"), [("INPUTS", "12"), ("TOKENS", "1600"), ("TEXT_LENGTH", "1800")], ids=lambda value: value
)
def test_windows_count_against_the_limits(load, tmp_path, variable, value):
    service = load_case(load, "zero-shot-classification", tmp_path, **{f"SAGEMAKER_HF_MAX_{variable}": value})
    assert service.send({"inputs": LONG[:1700], "parameters": LABELS}).status == 200
    response = service.send({"inputs": LONG, "parameters": LABELS | {"long_text": "max"}})
    assert (response.status, f"SAGEMAKER_HF_MAX_{variable}".encode() in response.body) == (413, True)


@pytest.mark.parametrize("case", ["text-classification", "token-classification", "fill-mask"])
def test_a_long_sample_still_checks_an_engine(load, tmp_path, case):
    (tmp_path / "samples.txt").write_text(f"[MASK] {LONG}\n" + "".join(f"[MASK] {n}\n" for n in range(99)))
    service = load_case(load, case, tmp_path, SAGEMAKER_HF_SAMPLES=str(tmp_path / "samples.txt"))
    assert service.ask("[MASK]")


def test_windows_are_refused_where_they_would_be_passed_over(load, tmp_path):
    script = "def predict_fn(data, model): return model(data['inputs'], **data['parameters'])"
    service = load_case(load, "zero-shot-classification", models.with_script(tmp_path, script))
    assert "long_text" in service.refusal(LONG, long_text="max", **LABELS)
    plain = load_case(load, "text-classification", tmp_path / "plain")
    assert 'Leave out "truncation"' in plain.refusal(LONG, long_text="max", truncation=True)
