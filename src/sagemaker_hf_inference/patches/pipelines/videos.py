"""Have transformers read videos with PyAV, and take the frames that a model was trained on."""

import functools
import os
from importlib.util import find_spec
from itertools import islice
from typing import Any

from sagemaker_hf_inference.codecs.audio import count_frames
from sagemaker_hf_inference.core.errors import InferenceError

_USUAL_FRAME_RATE = 24


def decode_videos_with_av(module: Any) -> None:
    """Have video processors read with PyAV if torchcodec is missing, which needs FFmpeg's libraries."""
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
    """The chosen frames and the video's metadata."""
    import av
    import numpy as np
    from transformers.video_utils import VideoMetadata

    with av.open(path) as container:
        stream = container.streams.video[0]
        count = count_frames(container)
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
    """Have a model saved by version 4 classify a video's first frames. With torchvision, 5 samples all through it."""
    initialize = pipelines.VideoClassificationPipeline.__init__

    @functools.wraps(initialize)
    def as_it_was_saved(pipeline: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(pipeline, *arguments, **keywords)
        if pipeline.image_processor is not None and str(pipeline.model.config.transformers_version).startswith("4."):
            pipeline.video_processor = None

    pipelines.VideoClassificationPipeline.__init__ = as_it_was_saved
