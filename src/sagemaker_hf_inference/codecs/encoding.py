"""The default postprocessing: predictions become a body of the type that the client accepts."""

from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.csv_writer import as_one_dict, dicts_in, write_csv
from sagemaker_hf_inference.codecs.decoding import Decoded
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.codecs.media_types import negotiate
from sagemaker_hf_inference.settings import Settings

WRITABLE = (media_types.JSON, media_types.JSON_LINES, media_types.CSV)


def encode(predictions: list[Any], accept: str, request: Decoded, settings: Settings) -> tuple[bytes, str]:
    """The body and content type for a request's predictions, one for each of its records."""
    chosen = negotiate(accept, WRITABLE)
    if chosen.kind == media_types.CSV:
        return _csv(predictions, request, settings), chosen.name
    if chosen.kind == media_types.JSON_LINES or request.is_lines:
        return b"".join(write_json(answer) + b"\n" for answer in _by_line(predictions, request)), chosen.name
    return write_json(predictions[0]), chosen.name


def _csv(predictions: list[Any], request: Decoded, settings: Settings) -> bytes:
    if settings.batch_job and (request.is_lines or request.csv_rows is not None):
        dicts = [as_one_dict(answer) for answer in _by_line(predictions, request)]
    else:
        dicts = [row for prediction in predictions for row in dicts_in(prediction)]
    header = request.csv_has_header or not settings.batch_job
    return write_csv(dicts, header=header, escape_formulas=settings.csv_escape_formulas)


def _by_line(predictions: list[Any], request: Decoded) -> list[Any]:
    """One answer for each line of the request. A CSV is a single record, whose prediction lists its rows' answers."""
    whole = predictions[0]
    return whole if isinstance(whole, list) and len(whole) == request.csv_rows else predictions
