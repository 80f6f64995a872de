"""Put each row of a request beside its answer, so that a batch job's output can be read without its input."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.columns import by_key, free_names
from sagemaker_hf_inference.codecs.csv_reader import read_rows
from sagemaker_hf_inference.codecs.csv_rows import lines_of
from sagemaker_hf_inference.codecs.decoding import Decoded
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings


def rows_of(body: bytes, content_type: media_types.MediaType, decoded: Decoded, settings: Settings) -> list[Any]:
    """Each row's columns, read afresh. There are none for a body that is one input."""
    if not (header := decoded.csv_header):
        return list(map(_line, decoded.readers)) if decoded.is_lines else []
    keys, text = by_key(header.names), decode_text(body, content_type.parameter("charset"))
    return [
        dict(zip(keys, chain(cells, repeat("")), strict=False)) for cells in read_rows(lines_of(text), header, settings)
    ]


def beside(rows: Iterable[dict[str, Any]], answers: Iterable[tuple[str, Any]]) -> Iterator[bytes]:
    """Lines of JSON. Each answer comes with the name of its column."""
    for row, (name, value) in zip(rows, answers, strict=True):
        yield write_json(row | {free_names([name], row)[0]: value}) + b"\n"


def _line(read: Any) -> dict[str, Any]:
    try:
        value = read()
    except InferenceError:  # which its answer has
        return {}
    return value if isinstance(value, dict) else {"inputs": value}
