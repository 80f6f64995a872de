"""Recordings as people have them: joined, damaged, or as samples at any rate."""

import numpy as np
import pytest
import transformers

from sagemaker_hf_inference.codecs.audio import read_audio
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.settings import Settings
from tests.support import models
from tests.support.every_task import CASES, load_case
from tests.support.media import in_base64, tone
from tests.support.services import close_to

pytestmark = pytest.mark.both_transformers

MP3 = tone(2, 44100, 2, "mp3", "mp3")
MIDDLE = len(MP3) // 2
WAVE = np.sin(np.arange(22050) * 2 * np.pi * 440 / 22050) / 2
HANDS_ON = "def predict_fn(data, model): return model(data['inputs'])"


def read(data):
    return read_audio(data, 16000, Budget(Settings()))


@pytest.mark.parametrize(
    ("data", "seconds"),
    [
        (MP3 + MP3, 4),
        (MP3 + tone(2, 22050, 1, "mp3", "mp3"), 4),
        (MP3[:MIDDLE] + bytes(600) + MP3[MIDDLE + 600 :], 2),
        (MP3 + np.random.default_rng(0).bytes(300), 2),
    ],
    ids=["joined", "two rates", "zeroed bytes", "junk at the end"],
)
def test_an_mp3_that_players_read(data, seconds):
    samples = read(data)
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.15)
    assert [np.abs(np.fft.rfft(part, 16000)).argmax() for part in (samples[:8000], samples[-10000:-2000])] == [440, 440]


def test_a_recording_that_is_mostly_damage_is_refused():
    data = bytearray(tone(4, 44100, 1, "adts", "aac"))
    starts = [at for at in range(len(data) - 1) if data[at : at + 2] == b"\xff\xf1"]
    for start in starts[20::2]:
        data[start + 7 : start + 12] = b"\x1f" * 5
    with pytest.raises(InferenceError, match="damaged"):
        read(bytes(data))


def heard(service, body):
    """The samples that reach the pipeline's feature extractor."""
    extractor, given = type(service.pipeline.feature_extractor), []
    call = extractor.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            extractor, "__call__", lambda self, raw, **options: given.append(raw) or call(self, raw, **options)
        )
        response = service.send(body)
    assert response.status == 200, response.body
    return np.ravel(given[0])


@pytest.mark.parametrize("case", ["audio-classification", "automatic-speech-recognition"])
@pytest.mark.parametrize("script", ["", HANDS_ON], ids=["default", "script"])
def test_samples_keep_their_pitch_and_loudness(load, tmp_path, case, script):
    service = load_case(load, case, models.with_script(tmp_path, script))
    whole = (WAVE * 2**15).astype(int)
    bodies = [
        {"inputs": {"array": one.tolist(), "sampling_rate": 22050}} for one in (WAVE, whole, np.stack([WAVE] * 2))
    ]
    bodies.append({"inputs": {"raw": WAVE.tolist(), "sampling_rate": 22050.0}})
    for body in bodies if script else [*bodies, {"inputs": WAVE.tolist(), "sampling_rate": 22050}]:
        samples = heard(service, body)
        assert (len(samples), np.abs(np.fft.rfft(samples)).argmax(), samples.max().item()) == (
            16000,
            440,
            close_to(0.5, 0.01),
        )
    for bad in ({"raw": [[0.1], [0.1, 0.2]]}, {"raw": [1e30] * 999}, {"raw": ["a"]}, {"sampling_rate": 0}):
        assert "amples" in service.refusal({"raw": WAVE.tolist(), "sampling_rate": 22050} | bad)


def test_whisper_names_the_language_of_a_long_recording_as_of_a_short_one(load):
    service = load(models.from_hub(models.SPEECH), SAGEMAKER_HF_ENGINE="torch")
    options = CASES["automatic-speech-recognition, Whisper"].parameters["generate_kwargs"] | {"language": "de"}
    short, long = (service.ask(in_base64(tone(n)), return_language=True, generate_kwargs=options) for n in (2, 31))
    language = None if transformers.__version__.startswith("4.") else "german"  # whose own pipeline loses it
    assert [short["chunks"], long["chunks"]] == [[{"language": language, "text": one["text"]}] for one in (short, long)]
