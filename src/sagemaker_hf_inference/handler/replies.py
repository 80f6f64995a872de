"""What `postprocess_fn` and `transform_fn` return, as bytes."""

from collections.abc import Iterator
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.events import write_event
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.coroutines import Future
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Piece, Token
from sagemaker_hf_inference.core.settings import Settings

Body = bytes | Iterator[Any]


def read_reply(result: Any, accept: str) -> tuple[Body, str]:
    """The body and content type that a hook's result stands for."""
    content_type = None
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], str) and "/" in result[1]:
        result, content_type = result
    if isinstance(result, str | bytes | bytearray | memoryview | Iterator):
        body = result if isinstance(result, Iterator) else chunk_bytes(result)
        return body, content_type or media_types.first_choice(accept, media_types.JSON)
    return write_json(result), content_type or media_types.JSON


def chunk_bytes(chunk: Any) -> bytes:
    if isinstance(chunk, str):
        return chunk.encode(errors="backslashreplace")
    if isinstance(chunk, bytes | bytearray | memoryview):
        return bytes(chunk)
    return write_json(chunk) + b"\n"


def as_piece(chunk: Any, content_type: str) -> Piece | Future:
    if isinstance(chunk, dict) and content_type.startswith(media_types.EVENTS):
        return write_event(chunk)
    return chunk if isinstance(chunk, Token | Future) else chunk_bytes(chunk)


def as_line(body: Body, settings: Settings) -> bytes:
    line = bytearray()
    for chunk in [body] if isinstance(body, bytes) else map(chunk_bytes, body):
        line += chunk
        Limit.ANSWER_BYTES.check(len(line), settings)
    return bytes(line if line.endswith(b"\n") else line + b"\n")
