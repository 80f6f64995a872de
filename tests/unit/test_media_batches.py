"""Requests on pictures and sound share forward passes where that changes no answer."""

import io
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.support import reference
from tests.support.every_task import CASES, SEEING, SMALL, hearing, made, seeing
from tests.support.media import in_base64
from tests.support.services import close_to, request

pytestmark = pytest.mark.both_transformers

RANDOM = np.random.default_rng(0)
PICTURES = [Image.fromarray(RANDOM.integers(0, 256, (40, 30 + n, 3), np.uint8)) for n in range(4)]
LABELS = [["tea", "rain"], ["rain", "a very long walk by the sea", "tea"], ["tea", "rain"], ["one"]]
MASKED = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "initializer_range": 0.3}
TEXT = SMALL | {"vocab_size": 30522, "eos_token_id": 102}


def sounds(*lengths):
    return [RANDOM.normal(0, 0.2, length).astype(np.float32) for length in lengths]


def as_json(value):
    if isinstance(value, np.ndarray):
        return value.tolist()
    value.save(file := io.BytesIO(), "PNG")
    return in_base64(file.getvalue())


@pytest.fixture
def passes_for(load, tmp_path):
    """Sends each input as a request, holds the answers to the pipeline's own, and gives the rows in each pass."""

    def run(task, save, inputs, parameters):
        save(tmp_path)
        service, stock, passes = load(tmp_path, HF_TASK=task), reference.pipeline(task, tmp_path), []
        expected = [stock(one, **own) for one, own in zip(inputs, parameters, strict=True)]
        service.pipeline.model.register_forward_hook(lambda model, given, outputs: passes.append(len(outputs[0])))
        bodies = ({"inputs": as_json(one), "parameters": own} for one, own in zip(inputs, parameters, strict=True))
        answers = [json.loads(response.body) for response in service.handle([request(body) for body in bodies])]
        assert answers == close_to(expected, 1e-4)
        return passes

    return run


@pytest.mark.parametrize("name", ["CLIPModel", "SiglipModel"])
def test_pictures_with_different_labels(passes_for, name):
    save = seeing(name, text_config=TEXT, vision_config=SEEING)
    parameters = [{"candidate_labels": labels} for labels in LABELS]
    assert passes_for("zero-shot-image-classification", save, PICTURES, parameters) == [4]


def test_sounds_with_different_labels(passes_for):
    task, parameters = "zero-shot-audio-classification", [{"candidate_labels": labels} for labels in LABELS]
    assert passes_for(task, CASES[task].save, sounds(9000, 20000, 9000, 5000), parameters) == [4]


@pytest.mark.parametrize(
    ("task", "head", "parameters"),
    [
        ("audio-classification", "ForSequenceClassification", {"top_k": 2}),
        ("automatic-speech-recognition", "ForCTC", {"return_timestamps": "char"}),
    ],
)
@pytest.mark.parametrize(
    ("config", "passes"), [(MASKED, [4]), ({}, [1, 2, 1])], ids=["masked", "statistics over the padding"]
)
def test_recordings_are_padded_only_where_the_model_cannot_tell(passes_for, task, head, parameters, config, passes):
    inputs = sounds(8000, 7000, 8000, 8900)
    assert passes_for(task, hearing("Wav2Vec2" + head, **config), inputs, [parameters] * 4) == passes


def test_a_model_that_should_hide_padding_and_does_not_is_found_out(passes_for):
    save = hearing("Wav2Vec2ForCTC", **MASKED, add_adapter=True, output_hidden_size=32, num_adapter_layers=1)
    assert passes_for("automatic-speech-recognition", save, sounds(8000, 7000, 8320), [{}] * 3) == [1, 1, 1]


def test_the_chunks_of_recordings_share_a_pass(passes_for):
    parameters = [{"chunk_length_s": 1, "stride_length_s": 0.2, "return_timestamps": "word"}] * 2
    save = hearing("Wav2Vec2ForCTC", initializer_range=0.3)
    assert passes_for("automatic-speech-recognition", save, sounds(35200, 35200), parameters) == [6]


def test_spectrograms_of_one_size(passes_for):
    def save(folder):
        torch.manual_seed(0)
        made("ASTForAudioClassification", **SMALL, max_length=64, num_mel_bins=32).save_pretrained(folder)
        transformers.ASTFeatureExtractor(max_length=64, num_mel_bins=32).save_pretrained(folder)

    assert passes_for("audio-classification", save, sounds(3000, 9000, 16000), [{}] * 3) == [3]


def test_a_label_that_the_model_cannot_read_fails_only_its_own_request(load, tmp_path):
    seeing("CLIPModel", text_config=TEXT, vision_config=SEEING)(tmp_path)
    service = load(tmp_path, HF_TASK="zero-shot-image-classification")
    bodies = [{"inputs": as_json(PICTURES[0]), "parameters": {"candidate_labels": [one]}} for one in ("a", "a " * 90)]
    assert [response.status for response in service.handle([request(body) for body in bodies])] == [200, 400]
