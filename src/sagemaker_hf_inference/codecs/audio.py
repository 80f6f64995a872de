"""Read and write sound, through the FFmpeg libraries that PyAV brings."""

import io
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit

WAV = "audio/wav"

# Playlists and the like are left out: they would make FFmpeg open other files and URLs.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,amr,asf,au,caf,avi,mpeg,mpegts,gif"
_FULL_SCALES = (2**15, 2**23, 2**31)
_MAX_OVERSHOOT = 100  # past this, floats are whole samples that were never scaled
_MAX_DAMAGE = 0.1  # past this share of packets, a transcript would leave out too much to pass for the whole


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

    parts: list[Any] = []
    with opened(data, "audio") as container:
        # Joined files may differ in rate or channels, and a resampler takes one format.
        for _, frames in groupby(_frames(container, budget), _format_of):
            # Channels are averaged here: FFmpeg's own mix of float samples would make stereo louder.
            resampler = av.AudioResampler(format="flt", rate=rate)
            pieces = (piece for frame in chain(frames, [None]) for piece in resampler.resample(frame))
            parts += [piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1) for piece in pieces]
    if not parts:
        raise InferenceError("The audio is empty. Send a recording with sound in it.")
    return np.concatenate(parts)


def _frames(container: Any, budget: Budget) -> Iterator[Any]:
    """The frames, less those that cannot be decoded, such as the tags between joined files. Players skip those too."""
    import av

    good = bad = 0
    for packet in container.demux(audio=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            bad += 1
            continue
        good += 1
        for frame in frames:
            # Before resampling, which makes hours of one frame at a rate of 1.
            budget.spend(Limit.AUDIO_SECONDS, frame.samples / (frame.sample_rate or 1))
            yield frame
    if bad > max(_MAX_DAMAGE * good, 2):
        raise InferenceError(
            f"The audio is damaged: {bad} of its {good + bad} packets cannot be read. Export it again."
        )


def _format_of(frame: Any) -> tuple[Any, ...]:
    return frame.sample_rate, frame.format.name, frame.layout.name


def checked_rate(rate: Any) -> int:
    if not isinstance(rate, int | float | np.integer) or not 1000 <= rate <= 768_000 or rate != int(rate):
        raise InferenceError('Samples come as {"raw": [0.1, ...], "sampling_rate": 16000}, at a rate from 1000 up.')
    return int(rate)


def checked_samples(value: list[Any] | NDArray[Any]) -> NDArray[Any]:
    """Samples from -1 to 1. Whole numbers are scaled to that, since a model would hear only noise in them."""
    samples = value if isinstance(value, np.ndarray) else _as_array(value)
    if samples.dtype.kind not in "iuf" or samples.ndim not in (1, 2) or not samples.size:
        raise InferenceError("Audio samples must be a list of numbers, or a list of them for each channel.")
    if samples.dtype.kind == "u":  # whose silence is the middle of their range
        return samples / 2 ** (8 * samples.itemsize - 1) - 1
    peak = max(abs(float(samples.min())), abs(float(samples.max())))
    if not peak <= _FULL_SCALES[-1]:
        raise InferenceError("Audio samples must lie from -1 to 1, or be whole numbers of up to 32 bits. Scale them.")
    if peak > (1 if samples.dtype.kind == "i" else _MAX_OVERSHOOT) or samples.dtype == np.int16:
        return samples / next(scale for scale in _FULL_SCALES if peak < 2 * scale)
    return samples


def _as_array(values: list[Any]) -> NDArray[Any]:
    rows = values if values and isinstance(values[0], list) else [values]
    is_even = all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows)
    return np.array(values if is_even and all(type(one) in (int, float) for row in rows for one in row) else [])


def to_mono(samples: NDArray[Any], rate: int, wanted_rate: int) -> NDArray[np.float32]:
    """Samples as one channel at `wanted_rate`. Of two axes, the shorter is that of the channels."""
    import av

    mono = (samples.mean(axis=int(np.argmin(samples.shape))) if samples.ndim == 2 else samples).astype(np.float32)
    if rate == wanted_rate:
        return mono
    frame = av.AudioFrame.from_ndarray(mono[np.newaxis], format="flt", layout="mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler(format="flt", layout="mono", rate=wanted_rate)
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


def count_frames(container: Any, at_most: int | None = None) -> int:
    """Count the packets that are shown, so that nothing is decoded."""
    shown = (packet for packet in container.demux(video=0) if packet.size and not packet.is_discard)
    return sum(1 for _ in islice(shown, at_most))
