import io
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image

from sagemaker_hf_inference.codecs.audio import read_audio, write_wav
from sagemaker_hf_inference.codecs.decoding import read_npy
from sagemaker_hf_inference.codecs.embedded import file_bytes
from sagemaker_hf_inference.codecs.encoding import write_npy
from sagemaker_hf_inference.codecs.images import read_image
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.settings import Settings
from tests.support.media import file_of, in_base64, picture, tone

PNG = file_of(picture())


def budget(**settings):
    return Budget(Settings(**settings))


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = picture().transpose(Image.Transpose.ROTATE_90)
    assert np.array_equal(read_image(file_of(stored, exif=exif), Settings()), picture())


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("P", "GIF"), ("LA", "PNG"), ("CMYK", "JPEG"), ("RGB", "WEBP"), ("L", "TIFF")]
)
def test_every_mode_becomes_rgb(mode, kind):
    image = read_image(file_of(Image.new("RGB", (8, 8), (153,) * 3).convert(mode), kind), Settings(max_image_pixels=64))
    assert image.mode == "RGB"
    assert image.getpixel((3, 3)) == pytest.approx((153,) * 3, abs=3)


def drawing_on_a_clear_ground():
    """Files of two pixels, one black and one clear, in each way that a format has for it."""
    drawing = Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8))
    greys = Image.fromarray(np.array([[0, 9]], np.uint8))
    yield from (file_of(drawing, kind, lossless=True) for kind in ("PNG", "WEBP", "TIFF", "GIF"))
    yield file_of(drawing.convert("LA"))
    yield from (file_of(greys.convert(mode), transparency=9) for mode in ("L", "P"))
    yield file_of(greys.convert("RGB"), transparency=(9, 9, 9))
    yield file_of(Image.fromarray(np.array([[0, 9]], np.uint16)), transparency=9)


@pytest.mark.parametrize("data", list(drawing_on_a_clear_ground()), ids=range(9))
def test_what_is_clear_is_white(data):
    assert np.asarray(read_image(data, Settings())).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_what_is_half_clear_is_mixed_with_white():
    image = read_image(file_of(Image.new("RGBA", (1, 1), (255, 0, 0, 51))), Settings())
    assert image.getpixel((0, 0)) == (255, 204, 204)


def test_sixteen_bit_grey_keeps_its_shades():
    assert (
        read_image(file_of(Image.fromarray(np.full((2, 2), 2**15, np.uint16))), Settings()).getpixel((0, 0))
        == (128,) * 3
    )


@pytest.mark.parametrize(
    ("data", "status", "word"),
    [
        (PNG[:200], 400, "image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", 400, "unknown"),
        (file_of(picture(size=(99, 99))), 413, "PIXELS"),
    ],
)
def test_bad_images(data, status, word):
    with pytest.raises(InferenceError, match=word) as refusal:
        read_image(data, Settings(max_image_pixels=2000))
    assert refusal.value.status == status


@pytest.mark.parametrize(
    ("rate", "channels", "container", "codec"),
    [
        (16000, 1, "wav", "pcm_s16le"),
        (8000, 6, "wav", "pcm_s24le"),
        (44100, 2, "flac", "flac"),
        (44100, 2, "mp3", "mp3"),
        (48000, 1, "ogg", "libopus"),
        (22050, 2, "mp4", "aac"),
    ],
)
def test_any_recording_keeps_its_pitch_length_and_loudness(rate, channels, container, codec):
    samples = read_audio(tone(1, rate, channels, container, codec), 16000, budget())
    assert len(samples) == pytest.approx(16000, rel=0.1)
    assert np.abs(np.fft.rfft(samples, 16000)).argmax() == 440
    assert np.abs(samples[4000:8000]).max() == pytest.approx(0.5, abs=0.06)


def test_audio_limits(tmp_path):
    with pytest.raises(InferenceError, match="SAGEMAKER_HF_MAX_AUDIO_SECONDS"):
        read_audio(tone(3), 16000, budget(max_audio_seconds=2))
    (tmp_path / "a.wav").write_bytes(tone())
    with pytest.raises(InferenceError, match="audio cannot be read"):
        read_audio(f"ffconcat version 1.0\nfile {tmp_path}/a.wav\n".encode(), 16000, budget(max_audio_seconds=2))


def test_wav_round_trip():
    samples = np.linspace(-1, 1, 800, dtype=np.float32)
    assert read_audio(write_wav({"audio": samples[None], "sampling_rate": 8000}), 8000, budget()) == pytest.approx(
        samples, abs=1e-3
    )


def test_npy_is_never_pickled():
    assert read_npy(write_npy({"embeddings": [[1.0, 2.0]]})).tolist() == [[1.0, 2.0]]
    with_objects = io.BytesIO()
    np.save(with_objects, np.array([{}]))
    for body in (with_objects.getvalue(), pickle.dumps([1]), write_npy(np.zeros(100))[:200]):
        with pytest.raises(InferenceError, match="NPY"):
            read_npy(body)
    with pytest.raises(InferenceError, match="application/json"):
        write_npy([{"label": "a"}])


def test_base64_in_its_usual_spellings():
    plain = in_base64(PNG)
    url_safe = plain.replace("+", "-").replace("/", "_").rstrip("=")
    for text in (plain, "data:image/png;base64," + plain, plain[:76] + "\r\n" + plain[76:], url_safe):
        assert file_bytes(text, "image", budget()) == PNG


@pytest.fixture
def host():
    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", f"http://localhost:{self.server.server_port}/elsewhere")
            self.end_headers()
            self.wfile.write(PNG)

    with HTTPServer(("127.0.0.1", 0), Files) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_urls_are_fetched_only_from_listed_hosts(host):
    url, listed = f"http://127.0.0.1:{host.server_port}", budget(media_hosts="127.0.0.1")
    assert file_bytes(url + "/a.png", "image", listed) == PNG
    for address, limits in [(url + "/b.png", budget()), (url + "/moved", listed)]:
        with pytest.raises(InferenceError, match="SAGEMAKER_HF_MEDIA_HOSTS"):
            file_bytes(address, "image", limits)
    assert host.paths == ["/a.png", "/moved"]
