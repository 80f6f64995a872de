"""What a request costs is bounded in total, and a refusal comes before the work and names its setting."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from PIL import Image

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.generation.limits import prompt_context
from tests.support import models, reference
from tests.support.every_task import IMAGE, SHORT, SMALL, SOUND, load_case, writer
from tests.support.media import in_base64, tone
from tests.support.services import close_to, request

pytestmark = pytest.mark.both_transformers

HANDS_ON = 'def predict_fn(data, model): return model(data["inputs"], **data.get("parameters", {}))'
PROSE = "The queue did not move, and nobody on the quay could say why. "
WHISPER = "automatic-speech-recognition, Whisper"


def passes_of(service):
    """A list that grows with each forward pass of any part of the model."""
    passes = []
    for module in service.pipeline.model.modules():
        module.register_forward_pre_hook(lambda *_: passes.append(1))
    return passes


def assert_refused(service, body, setting, content_type="application/json"):
    passes = passes_of(service)
    response = service.send(body, content_type)
    assert (response.status, setting in response.body.decode(), len(passes)) == (413, True, 0), response.body[:300]


def flat(width, height):
    return in_base64(Image.new("1", (width, height)))


@pytest.mark.parametrize(
    ("task", "inputs", "parameters", "setting"),
    [
        ("text-generation", "a", {"num_beams": 20000}, "MAX_BEAMS"),
        ("text-generation", "a", {"num_return_sequences": 500}, "MAX_BEAMS"),
        ("text-generation", "a", {"max_new_tokens": 10**8, "cache_implementation": "static"}, "MAX_GENERATED_TOKENS"),
        ("text-generation", ["a"] * 200, {"num_return_sequences": 100, **SHORT}, "MAX_SEQUENCES"),
        ("text-generation", ["a"] * 9000, {"max_new_tokens": 250}, "MAX_GENERATED_TOKENS"),
        ("summarization", "a", {"num_beams": 100, "max_new_tokens": 5000}, "MAX_BEAM_TOKENS"),
        ("image-to-text", IMAGE, {"generate_kwargs": {"num_beams": 20000}}, "MAX_BEAMS"),
        (WHISPER, SOUND, {"generate_kwargs": {"num_beams": 20000}}, "MAX_BEAMS"),
        ("text-classification", ["a"] * 1_000_000, {}, "MAX_INPUTS"),
        ("sentence-embeddings", {"source_sentence": "a", "sentences": ["a"] * 200_000}, {}, "MAX_INPUTS"),
        ("zero-shot-classification", ["a"] * 1000, {"candidate_labels": ["b"] * 1000}, "MAX_INPUTS"),
        ("zero-shot-classification", ["a"] * 1000, {"candidate_labels": "b," * 1000}, "MAX_INPUTS"),
        ("zero-shot-image-classification", [IMAGE] * 100, {"candidate_labels": ["b"] * 2000}, "MAX_INPUTS"),
        ("question-answering", {"question": ["a"] * 200, "context": PROSE * 10_000}, {}, "MAX_TOKENS"),
        ("question-answering", {"question": "a", "context": PROSE * 20_000}, {}, "MAX_TEXT_LENGTH"),
        ("token-classification", PROSE * 20_000, {}, "MAX_TEXT_LENGTH"),
        ("token-classification", PROSE * 5000, {"stride": 122}, "MAX_TEXT_LENGTH"),
        ("text-classification", " " * 2_000_000 + "a", {}, "MAX_TEXT_LENGTH"),
        ("fill-mask", "[MASK] " * 128, {"top_k": 30522}, "MMS_MAX_RESPONSE_SIZE"),
        ("fill-mask", [{"input_ids": [5] * 128}] * 100, {}, "MMS_MAX_RESPONSE_SIZE"),
        ("image-classification", [flat(5000, 5000)] * 6, {}, "MAX_IMAGE_PIXELS"),
        ("audio-classification", [in_base64(tone(1, 8000))] * 11, {}, "MAX_AUDIO_SECONDS"),
        ("audio-classification", {"raw": [0.0] * 11_000, "sampling_rate": 1000}, {}, "MAX_AUDIO_SECONDS"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_small_request_for_much_work(load, tmp_path, task, inputs, parameters, setting):
    service = load_case(load, task, tmp_path, SAGEMAKER_HF_MAX_AUDIO_SECONDS="10")
    assert_refused(service, {"inputs": inputs, "parameters": parameters}, setting)


@pytest.mark.parametrize(
    ("task", "inputs", "parameters", "setting"),
    [
        ("text-generation", "a", {"num_beams": 20000}, "MAX_BEAMS"),
        ("text-generation", "a", {"max_new_tokens": 10**8, "cache_implementation": "static"}, "MAX_GENERATED_TOKENS"),
        ("text-classification", ["a"] * 1_000_000, {}, "MAX_INPUTS"),
        ("text-classification", PROSE * 80_000, {}, "MAX_TEXT_LENGTH"),
        ("zero-shot-classification", ["a"] * 1000, {"candidate_labels": ["b"] * 1000}, "MAX_INPUTS"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_same_through_a_script(load, tmp_path, task, inputs, parameters, setting):
    service = load_case(load, task, models.with_script(tmp_path, HANDS_ON))
    assert_refused(service, {"inputs": inputs, "parameters": parameters}, setting)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_refusal_in_a_scripts_thread_reaches_its_caller(load, tmp_path):
    script = """
        from threading import Thread
        from transformers import TextIteratorStreamer
        def transform_fn(model, body, content_type, accept):
            streamer = TextIteratorStreamer(model.tokenizer, timeout=30)
            Thread(target=model, args=["a"], kwargs={"streamer": streamer, "max_new_tokens": int(body)}).start()
            return streamer
    """
    service = load_case(load, "text-generation", models.with_script(tmp_path, script))
    assert_refused(service, str(10**8), "MAX_GENERATED_TOKENS")
    assert (service.send("-1").status, service.send("2").status) == (400, 200)


@pytest.mark.parametrize("bad_records", ["fail", "report"])
def test_the_lines_of_a_request_share_its_limits(load, tmp_path, bad_records):
    limits = {"SAGEMAKER_HF_MAX_INPUTS": "10", "SAGEMAKER_HF_BAD_RECORDS": bad_records}
    service, line = load_case(load, "text-classification", tmp_path, **limits), '{"inputs": ["a", "b"]}\n'
    assert len(service.send(line * 5).body.splitlines()) == 5
    assert_refused(service, line * 6, "MAX_INPUTS")
    assert_refused(service, "a\n" * 11, "MAX_INPUTS", "text/csv")
    responses = service.handle([request(body) for body in (line * 5, line * 6, line * 5)])
    assert [response.status for response in responses] == [200, 413, 200]


def test_a_batch_job_has_no_limit_on_rows_unless_it_sets_one(load, tmp_path):
    script = models.with_script(tmp_path, "def load_fn(model_dir): return len")
    assert load(script, SAGEMAKER_BATCH="true").send("a\n" * 150_000, "text/csv").body == b"150000"
    assert load(script, SAGEMAKER_BATCH="true", SAGEMAKER_HF_MAX_INPUTS="2").send("a\n" * 3, "text/csv").status == 413


@pytest.mark.parametrize(
    ("task", "inputs"), [("feature-extraction", [PROSE] * 20), ("sentence-embeddings", ["a"] * 300)]
)
def test_an_answer_that_would_be_too_large_is_not_computed(load, tmp_path, task, inputs):
    service = load_case(load, task, tmp_path / "plain", MMS_MAX_RESPONSE_SIZE="100000")
    assert service.send({"inputs": inputs}, accept="application/x-npy").status == 200
    assert_refused(service, {"inputs": inputs}, "MMS_MAX_RESPONSE_SIZE")
    reduced = models.with_script(tmp_path / "reduced", "def postprocess_fn(prediction): return 'little'")
    assert load_case(load, task, reduced, MMS_MAX_RESPONSE_SIZE="100000").send({"inputs": inputs}).status == 200


def test_a_thin_picture_is_not_scaled_up_to_gigabytes(load, tmp_path):
    load_case(load, "image-classification", tmp_path)
    size = {"size": {"shortest_edge": 224}, "crop_size": {"height": 32, "width": 32}}
    models.save_image_processor(tmp_path, "CLIPImageProcessor", **size)
    assert_refused(load(tmp_path, SAGEMAKER_HF_ENGINE="torch"), {"inputs": flat(60_000, 1)}, "MAX_IMAGE_PIXELS")


@pytest.mark.parametrize("script", ["", HANDS_ON])
@pytest.mark.parametrize("prompt", ["word " * 150, [{"role": "user", "content": "word " * 150}]], ids=["text", "chat"])
def test_a_prompt_is_counted_before_the_model_sees_it(load, tmp_path, script, prompt):
    """A model with rotary positions would not fail on it, but write nonsense."""
    writer("LlamaForCausalLM", **SMALL, max_position_embeddings=128)(tmp_path)
    service = load(models.with_script(tmp_path, script) if script else tmp_path)
    passes = passes_of(service)
    assert "the model reads 128 tokens" in service.refusal(prompt, **SHORT)
    assert not passes
    assert load(tmp_path, SAGEMAKER_HF_MAX_SEQUENCE_LENGTH="200").ask(prompt, **SHORT)


def test_a_long_prompt_is_refused_before_those_ahead_of_it_are_answered(load, tmp_path):
    service = load_case(load, "summarization", tmp_path)
    passes = passes_of(service)
    assert "8192 tokens" in service.refusal(["a", PROSE * 80_000], **SHORT)
    assert not passes
    assert service.ask(PROSE * 80_000, truncation=True, **SHORT) == service.ask(PROSE * 80, truncation=True, **SHORT)


def test_more_new_tokens_than_fit_may_be_asked_for_if_the_answer_ends_sooner(load, tmp_path):
    service, options = load_case(load, "text-generation", tmp_path), {"max_new_tokens": 50, "do_sample": False}
    assert service.ask("word " * 290, sequence_bias=[[[102], 99.0]], **options) == [{"generated_text": "word " * 290}]
    assert "did not end" in service.refusal("word " * 290, **options)
    passes = passes_of(service)
    assert "300 tokens" in service.refusal("word", max_new_tokens=301)
    assert "300 tokens" in service.refusal("word " * 290, min_new_tokens=50, **options)
    assert not passes


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.slow
def test_a_long_text_is_clipped_before_it_is_tokenized(load, tmp_path, monkeypatch, side):
    service = load_case(load, "text-classification", tmp_path)
    stock = reference.pipeline("text-classification", tmp_path)
    tokenizer = service.pipeline.tokenizer
    tokenizer.truncation_side = side
    stock.apply(lambda pipeline: setattr(pipeline.tokenizer, "truncation_side", side))
    words = np.random.default_rng(0).choice([*PROSE.split(), "  ", "x" * 150, "語", "unbelievably"], 12_000)
    long, longer, sparse = " ".join(words[:5000]), " ".join(words[5000:]), (" " * 300).join(words[:700])
    inputs = [long, sparse, *({"text": a, "text_pair": b} for a, b in [(long, longer), (longer, long), ("a", long)])]
    assert service.ask(inputs, truncation=True) == close_to(stock(inputs, truncation=True, max_length=130), 1e-5)

    lengths, tokenize = [], type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda *a, **k: lengths.append(len(a[1])) or tokenize(*a, **k))
    response = service.send({"inputs": PROSE * 80_000, "parameters": {"truncation": True}})
    assert (response.headers["x-input-truncated"], max(lengths) < 10_000) == ("true", True)
    assert "4960000 characters" in service.refusal(PROSE * 80_000)


def test_a_scripts_own_tokenizer_is_bounded_too(load, tmp_path):
    script = """
        from transformers import AutoTokenizer
        def load_fn(folder): return AutoTokenizer.from_pretrained(folder)
        def predict_fn(data, tokenizer): return tokenizer(data["inputs"], **data["parameters"])["input_ids"]
    """
    service = load_case(load, "text-classification", models.with_script(tmp_path, script))
    expected = models.tokenizer()([PROSE * 80, "a"], truncation=True)["input_ids"]
    assert service.ask([PROSE * 80_000, "a"], truncation=True) == expected
    assert "padded" in service.refusal("a", padding="max_length", max_length=10**7)
    assert service.send({"inputs": ["a"] * 200_000, "parameters": {}}).status == 413


def test_heavy_requests_in_one_batch_go_in_turn(load, tmp_path, monkeypatch):
    service, sizes = load_case(load, "text-classification", tmp_path, SAGEMAKER_HF_MAX_INPUTS="100"), []
    predict = service.task.predict
    monkeypatch.setattr(service.task, "predict", lambda calls: sizes.append(len(calls)) or predict(calls))
    responses = service.handle([request({"inputs": ["a"] * count}) for count in (1, 1, 90, 90, 1)])
    assert ([len(json.loads(one.body)) for one in responses], sizes) == ([1, 1, 90, 90, 1], [3, 1, 1])


@pytest.mark.parametrize(
    ("scaling", "tokens"),
    [
        ({"rope_type": "linear", "factor": 2.0}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
    ],
)
def test_scaled_positions_count_once(scaling, tokens):
    config = transformers.LlamaConfig(max_position_embeddings=128, rope_scaling=scaling)
    assert prompt_context(SimpleNamespace(config=config), Settings()).tokens == tokens
