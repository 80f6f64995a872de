"""The default postprocessing: predictions become a body of the type that the client accepts."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs import audio, images, media_types
from sagemaker_hf_inference.codecs.csv_writer import as_one_dict, dicts_in, write_csv
from sagemaker_hf_inference.codecs.decoding import Decoded
from sagemaker_hf_inference.codecs.json_format import write_event, write_json
from sagemaker_hf_inference.codecs.media_types import negotiate
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings

WRITABLE = (media_types.JSON, media_types.JSON_LINES, media_types.CSV)


def encode(
    predictions: list[Any], accept: str, request: Decoded, settings: Settings
) -> tuple[bytes | Iterator[bytes], str]:
    """The body and content type for a request's predictions, one for each of its records."""
    only = None if request.is_lines else predictions[0]
    chosen = negotiate(accept, WRITABLE + _also_writable(only))
    if chosen.kind not in WRITABLE:
        return _in_own_format(only, chosen.kind), chosen.name
    if chosen.kind == media_types.CSV:
        return _csv(predictions, request, settings), chosen.name
    if chosen.kind == media_types.JSON_LINES or request.is_lines:
        return b"".join(write_json(answer) + b"\n" for answer in by_line(predictions, request)), chosen.name
    return write_json(predictions[0]), chosen.name


def _also_writable(prediction: Any) -> tuple[str, ...]:
    if isinstance(prediction, Iterator):
        return (media_types.EVENTS,)
    if images.as_image(prediction):
        return images.WRITABLE
    if audio.is_sound(prediction):
        return (audio.WAV,)
    if isinstance(prediction, str):
        return media_types.TEXT, media_types.NPY
    return () if prediction is None else (media_types.NPY,)


def _events(values: Iterator[Any]) -> Iterator[bytes]:
    try:
        yield from map(write_event, values)
    finally:
        getattr(values, "close", lambda: None)()


def _in_own_format(prediction: Any, kind: str) -> bytes | Iterator[bytes]:
    if kind == media_types.EVENTS:
        return _events(prediction)
    if image := images.as_image(prediction):
        return images.write_image(image, kind)
    if kind == media_types.TEXT:
        return prediction.encode(errors="backslashreplace")
    return audio.write_wav(prediction) if kind == audio.WAV else write_npy(prediction)


def _csv(predictions: list[Any], request: Decoded, settings: Settings) -> bytes:
    is_embeddings = isinstance(predictions[0], dict) and predictions[0].keys() == {"embeddings"}
    answers = by_line(predictions, request)
    # Each row of a CSV keeps its place, whether its answer has no dict or several.
    if len(answers) == request.csv_rows or (
        (settings.batch_job or is_embeddings) and (request.is_lines or request.csv_rows is not None)
    ):
        dicts = [as_one_dict(answer) for answer in answers]
    else:
        dicts = [row for prediction in predictions for row in dicts_in(prediction)]
    is_later_chunk = settings.batch_job and request.csv_header and not request.csv_header.is_in_text
    return write_csv(dicts, settings, header=not is_later_chunk)


def by_line(predictions: list[Any], request: Decoded) -> list[Any]:
    """One answer for each line of the request. A CSV is a single record, whose prediction lists its rows' answers."""
    whole = predictions[0]
    if isinstance(whole, dict) and whole.keys() == {"embeddings"} and request.csv_rows is not None:
        return [{"embeddings": vector} for vector in whole["embeddings"]]
    return whole if isinstance(whole, list) and len(whole) == request.csv_rows else predictions


def write_npy(prediction: Any) -> bytes:
    if isinstance(prediction, dict) and len(prediction) == 1:  # such as {"embeddings": ...}
        (prediction,) = prediction.values()
    buffer = io.BytesIO()
    try:
        array = np.asarray(prediction.detach().cpu() if hasattr(prediction, "detach") else prediction)
        np.save(buffer, array, allow_pickle=False)
    except ValueError:
        raise InferenceError("This answer is no array of numbers or texts. Accept application/json.", 406) from None
    return buffer.getvalue()
