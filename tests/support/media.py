"""Pictures and sounds, made here."""

import base64
import io

import av
import numpy as np
from PIL import Image


def picture(seed=0, size=(48, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)).resize(size)


def file_of(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def in_base64(data):
    return base64.b64encode(data if isinstance(data, bytes) else file_of(data)).decode()


def tone(seconds=1.0, rate=16000, channels=1, container="wav", codec="pcm_s16le"):
    """440 Hz at half of full scale."""
    wave = (np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * 440 / rate) * 2**14).astype(np.int16)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[channels]
    frame = av.AudioFrame.from_ndarray(np.repeat(wave, channels)[None], format="s16", layout=layout)
    frame.sample_rate = rate
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()
