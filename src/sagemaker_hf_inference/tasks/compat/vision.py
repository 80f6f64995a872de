"""Have torchvision import beside any build of torch, and change no answer by being there."""

import functools
import logging
import os
import sys
from importlib.util import find_spec
from itertools import islice
from typing import Any

from sagemaker_hf_inference.errors import InferenceError

logger = logging.getLogger(__name__)

_SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
_USUAL_FRAME_RATE = 24


def allow_import(extension: Any) -> None:
    """PyPI's torchvision is built for CUDA. Beside a torch for CPUs it fails to import, and so would transformers."""
    import torch

    if extension._has_ops():
        return
    logger.warning(
        "torchvision was built for another torch, so its compiled operators are missing. Few models need them; "
        "for those, install both from the same index"
    )
    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", _SCHEMA)


def supply_suppression(module: Any) -> None:
    """Non-maximum suppression, the one compiled operator that most detectors need."""

    def nms(boxes: Any, scores: Any, iou_threshold: float) -> Any:
        left, kept = scores.argsort(descending=True, stable=True), []
        while len(left):
            kept.append(int(left[0]))
            left = left[1:][~(module.box_iou(boxes[left[:1]], boxes[left[1:]])[0] > iou_threshold)]
        return left.new_tensor(kept)

    if not sys.modules["torchvision.extension"]._has_ops():
        module.nms = nms


def prefer_pillow(module: Any) -> None:
    """With torchvision installed, transformers 5 resizes by that, to other pixels than 4 did."""
    if not (resolve := getattr(module, "_resolve_backend", None)):
        return

    @functools.wraps(resolve)
    def resolve_backend(backend: str | None, use_fast: bool | None, name: str | None) -> str:
        is_open = backend is None and use_fast is None and not (name or "").endswith("Fast")
        return resolve("pil" if is_open else backend, use_fast, name)

    module._resolve_backend = resolve_backend


def decode_videos_with_av(module: Any) -> None:
    """Video processors would need torchcodec, which in turn needs FFmpeg's libraries."""
    fetch = module.BaseVideoProcessor.fetch_videos

    @functools.wraps(fetch)
    def fetch_videos(processor: Any, source: Any, sample_indices_fn: Any = None) -> Any:
        if isinstance(source, list):
            return list(zip(*(fetch_videos(processor, one, sample_indices_fn) for one in source), strict=True))
        if isinstance(source, str) and os.path.isfile(source):
            return _read_video(source, sample_indices_fn)
        return module.load_video(source, backend="pyav", sample_indices_fn=sample_indices_fn)

    if not find_spec("torchcodec"):
        module.BaseVideoProcessor.fetch_videos = fetch_videos


def _read_video(path: str, choose: Any) -> tuple[Any, Any]:
    """The chosen frames and the video's metadata. They are counted, as WebM and others do not state their number."""
    import av
    import numpy as np
    from transformers.video_utils import VideoMetadata

    with av.open(path) as container:
        stream = container.streams.video[0]
        count = sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)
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


def keep_first_frames(pipelines: Any) -> None:
    """Version 4 classified a video's first frames. With torchvision installed, 5 takes them from all through it."""
    initialize = pipelines.VideoClassificationPipeline.__init__

    @functools.wraps(initialize)
    def as_it_was_saved(pipeline: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(pipeline, *arguments, **keywords)
        if pipeline.image_processor is not None and str(pipeline.model.config.transformers_version).startswith("4."):
            pipeline.video_processor = None

    pipelines.VideoClassificationPipeline.__init__ = as_it_was_saved
