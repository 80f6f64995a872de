"""Have the libraries read sound, video and pictures with what is installed, and give the same pixels everywhere."""

import logging
import os
import shutil
import sys
from importlib.util import find_spec
from itertools import islice
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs import audio
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.patches.registry import edits, listed, wraps
from sagemaker_hf_inference.tasks import caller

logger = logging.getLogger(__name__)

_USUAL_FRAME_RATE = 24
_NMS_SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"


@wraps("transformers.pipelines.zero_shot_audio_classification:ffmpeg_read", releases=">=4.27")
@wraps("transformers.pipelines.audio_classification:ffmpeg_read")
@wraps("transformers.pipelines.automatic_speech_recognition:ffmpeg_read")
def read_audio(read: Any, data: bytes, rate: int) -> Any:
    """Lets audio pipelines read files where the ffmpeg program is missing."""
    if shutil.which("ffmpeg") or not caller.operator:
        return read(data, rate)
    return audio.read_audio(data, rate, caller.current.budget if caller.current else Budget(caller.operator.settings))


@wraps("transformers.pipelines.audio_classification:AudioClassificationPipeline.preprocess")
@wraps("transformers.pipelines.automatic_speech_recognition:AutomaticSpeechRecognitionPipeline.preprocess")
def resample(preprocess: Any, pipeline: Any, /, inputs: Any, *arguments: Any, **options: Any) -> Any:
    """Lets audio pipelines take samples at any rate without torchaudio."""
    if isinstance(inputs, dict) and "sampling_rate" in inputs and {"raw", "array"} & inputs.keys():
        inputs = _resampled(inputs, pipeline.feature_extractor.sampling_rate)
    return preprocess(pipeline, inputs, *arguments, **options)


def _resampled(recording: dict[str, Any], wanted_rate: int) -> dict[str, Any]:
    name = "raw" if "raw" in recording else "array"
    rate = recording["sampling_rate"]
    if isinstance(recording[name], list):  # as JSON gave it
        recording = recording | {name: audio.checked_samples(recording[name])}
    if rate == wanted_rate or find_spec("torchaudio"):
        return recording
    samples = audio.to_mono(np.asarray(recording[name]), audio.checked_rate(rate), wanted_rate)
    recording = recording | {name: samples, "sampling_rate": wanted_rate}
    if stride := recording.get("stride"):
        recording["stride"] = tuple(round(side * wanted_rate / rate) for side in stride)
    return recording


@wraps("transformers.video_processing_utils:BaseVideoProcessor.fetch_videos", releases=">=4.52")
def fetch_videos(fetch: Any, processor: Any, /, source: Any, **options: Any) -> Any:
    """Lets video processors read files without torchcodec, which needs FFmpeg's libraries."""
    from transformers.video_utils import load_video

    if find_spec("torchcodec"):
        return fetch(processor, source, **options)
    if isinstance(source, list):
        return list(zip(*(processor.fetch_videos(one, **options) for one in source), strict=True))
    if isinstance(source, str) and os.path.isfile(source):
        return _read_video(source, options.get("sample_indices_fn"))
    return load_video(source, backend="pyav", **options)


def _read_video(path: str, choose: Any) -> tuple[Any, Any]:
    """The chosen frames and the video's metadata."""
    import av
    from transformers.video_utils import VideoMetadata

    with av.open(path) as container:
        stream = container.streams.video[0]
        count = audio.count_frames(container)
        rate = float(stream.average_rate or stream.guessed_rate or _USUAL_FRAME_RATE)
        about = VideoMetadata(count, fps=rate, width=stream.width, height=stream.height, duration=count / rate)
    about.frames_indices = choose(metadata=about) if choose else range(count)
    order = [int(index) for index in about.frames_indices]
    wanted = set(order)
    with av.open(path) as container:
        frames = enumerate(islice(container.decode(video=0), max(order) + 1))
        pictures = {index: frame.to_ndarray(format="rgb24") for index, frame in frames if index in wanted}
    if len(pictures) < len(wanted):
        raise InferenceError("Some of the video's frames cannot be decoded. Export it again.")
    return np.stack([pictures[index] for index in order]), about


@edits("torchvision.extension")
def declare_operators(extension: Any) -> None:
    """Lets a torchvision that was built for CUDA import beside a torch for CPUs."""
    import torch

    if extension._has_ops():
        return
    logger.warning(
        "torchvision was built for another torch, so its compiled operators are missing. Few models need them; "
        "for those, install both from the same index"
    )
    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", _NMS_SCHEMA)


@edits("torchvision.ops.boxes")
def supply_nms(module: Any) -> None:
    """Gives such a torchvision non-maximum suppression, the one compiled operator that most detectors need."""

    def nms(boxes: Any, scores: Any, iou_threshold: float) -> Any:
        left, kept = scores.argsort(descending=True, stable=True), []
        while len(left):
            kept.append(int(left[0]))
            left = left[1:][~(module.box_iou(boxes[left[:1]], boxes[left[1:]])[0] > iou_threshold)]
        return left.new_tensor(kept)

    if not sys.modules["torchvision.extension"]._has_ops():
        module.nms = nms


@wraps("transformers.models.auto.image_processing_auto:_resolve_backend", releases=">=5.4")
def prefer_pillow(resolve: Any, backend: str | None, use_fast: bool | None, name: str | None) -> str:
    """Resizes with Pillow, as transformers 4 did. Version 5 prefers torchvision, which gives other pixels."""
    is_unspecified = backend is None and use_fast is None and not (name or "").endswith("Fast")
    return resolve("pil" if is_unspecified else backend, use_fast, name)


@listed("PIL.Image:MAX_IMAGE_PIXELS")
def allow_pixels(most: int) -> None:
    """Raises Pillow's own limit on a picture's size to SAGEMAKER_HF_MAX_IMAGE_PIXELS."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, most)
