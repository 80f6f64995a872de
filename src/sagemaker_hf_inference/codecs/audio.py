"""Read and write sound, through the FFmpeg libraries that PyAV brings."""

import io
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Budget, Limit

WAV = "audio/wav"

# Playlists and the like are left out: they would make FFmpeg open other files and URLs.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,amr,asf,au,caf,avi,mpeg,mpegts,gif"


@contextmanager
def opened(data: bytes, kind: str) -> Iterator[Any]:
    """A container with a stream of `kind`, which is audio or video."""
    import av

    advice = "Send a whole " + ("WAV, FLAC, MP3, Ogg or M4A file." if kind == "audio" else "MP4 or WebM file.")
    try:
        with av.open(io.BytesIO(data), "r", container_options={"format_whitelist": _CONTAINERS}) as container:
            if not getattr(container.streams, kind):
                raise InferenceError(f"The file has no {kind} in it. {advice}")
            yield container
    except (av.FFmpegError, ValueError, OSError):
        raise InferenceError(f"The {kind} cannot be read. {advice}") from None


def read_audio(data: bytes, rate: int, budget: Budget) -> NDArray[np.float32]:
    """One channel at `rate`, with samples from -1 to 1. Its real length is spent, whatever its header claims."""
    import av

    parts = []
    with opened(data, "audio") as container:
        # Channels are averaged here: FFmpeg's own mix of float samples would make stereo louder.
        resampler = av.AudioResampler(format="flt", rate=rate)
        for frame in chain(container.decode(audio=0), [None]):
            if frame is not None:  # before resampling, which makes hours of one frame at a rate of 1
                budget.spend(Limit.AUDIO_SECONDS, frame.samples / (frame.sample_rate or 1))
            parts += [piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1) for piece in resampler.resample(frame)]
    if not parts:
        raise InferenceError("The audio is empty. Send a recording with sound in it.")
    return np.concatenate(parts)


def to_mono(samples: NDArray[Any], rate: int, wanted_rate: int) -> NDArray[np.float32]:
    """Samples as one channel at `wanted_rate`. Of two axes, the shorter is that of the channels."""
    import av

    mono = (samples.mean(axis=int(np.argmin(samples.shape))) if samples.ndim == 2 else samples).astype(np.float32)
    if rate == wanted_rate:
        return mono
    frame = av.AudioFrame.from_ndarray(mono[np.newaxis], format="flt", layout="mono")
    frame.sample_rate, resampler = rate, av.AudioResampler(format="flt", layout="mono", rate=wanted_rate)
    pieces = [piece.to_ndarray()[0] for given in (frame, None) for piece in resampler.resample(given)]
    return np.concatenate(pieces or [mono[:1]])


def seconds_of(data: bytes) -> float:
    """A recording's length by its header, or 0 if that does not say."""
    import av

    with opened(data, "audio") as container:
        return max(0, container.duration or 0) / av.time_base


def is_sound(prediction: Any) -> bool:
    return isinstance(prediction, dict) and {"audio", "sampling_rate"} <= prediction.keys()


def write_wav(prediction: dict[str, Any]) -> bytes:
    samples = np.atleast_2d(np.squeeze(prediction["audio"]))
    by_time = samples.T if samples.shape[0] < samples.shape[1] else samples
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(by_time.shape[1])
        file.setsampwidth(2)
        file.setframerate(prediction["sampling_rate"])
        file.writeframes((by_time.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return buffer.getvalue()
