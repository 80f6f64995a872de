"""Have a script's audio pipeline take samples at any rate. It would need torchaudio for that."""

import functools
from importlib.util import find_spec
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs import audio


def allow_any_rate(pipelines: Any) -> None:
    for pipeline_class in (pipelines.AutomaticSpeechRecognitionPipeline, pipelines.AudioClassificationPipeline):
        _patch(pipeline_class)


def _patch(pipeline_class: Any) -> None:
    preprocess = pipeline_class.preprocess

    @functools.wraps(preprocess)
    def with_any_rate(pipeline: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(inputs, dict) and "sampling_rate" in inputs and {"raw", "array"} & inputs.keys():
            inputs = _resampled(inputs, pipeline.feature_extractor.sampling_rate)
        return preprocess(pipeline, inputs, *arguments, **options)

    pipeline_class.preprocess = with_any_rate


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
