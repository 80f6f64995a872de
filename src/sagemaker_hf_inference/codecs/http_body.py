"""Undo what HTTP wraps around a body: an HTML form, or compression."""

import math
import re
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from typing import cast
from urllib.parse import unquote_to_bytes

from python_multipart import FormParser, multipart

from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

ENCODINGS = ("gzip", "x-gzip", "deflate")

# zlib copies whatever it was given beyond a member's end, so it gets little at first and more as the member goes on.
_FIRST_PIECE, _MAX_PIECE = 256, 2**20
_WHOLE_ESCAPES = re.compile(rb".{1,65536}[^%]*", re.DOTALL)


@dataclass
class Field:
    content: bytes
    content_type: str


def read_multipart(body: bytes, content_type: MediaType, settings: Settings) -> dict[str, Field]:
    """A form's fields by name. Only a name that ends in [] may be repeated, and its values are joined by commas."""
    parts: list[multipart.Field | multipart.File] = []
    ends: list[bool] = []

    def add(part: multipart.Field | multipart.File) -> None:
        parts.append(part)
        Limit.FORM_FIELDS.check(len(parts), settings)

    boundary, in_memory = content_type.parameter("boundary") or None, {"MAX_MEMORY_FILE_SIZE": math.inf}
    with suppress(ValueError):  # the parser's errors are of this kind, and may quote the body
        FormParser("multipart/form-data", add, add, lambda: ends.append(True), boundary, config=in_memory).write(body)
    if not (parts and ends):
        raise InferenceError(
            "The form cannot be read: it is cut short, or lacks its boundary or a field's name. Write it with CRLF "
            "line ends and no Content-Transfer-Encoding, as `curl -F data=@FILE` does, or send the file as the body."
        )
    values, content_types = defaultdict[str, list[bytes]](list), {}
    for part in parts:
        name = (part.field_name or b"").decode(errors="replace")
        if name in values and not name.endswith("[]"):
            raise InferenceError("The form has a name twice. Send one field named data, or the file as the body.")
        content = part.value or b"" if isinstance(part, multipart.Field) else cast(BytesIO, part.file_object).getvalue()
        values[name].append(content)
        content_types[name] = part.content_type or ""
    return {name: Field(b",".join(values[name]), content_types[name]) for name in values}


def read_url_encoded(value: bytes) -> bytes:
    """Undo a field's escapes, in pieces, since the standard function makes an object of each."""
    return b"".join(unquote_to_bytes(piece[0].replace(b"+", b" ")) for piece in _WHOLE_ESCAPES.finditer(value))


def expand(data: bytes, max_bytes: int, settings: Settings) -> bytes | None:
    """The body that `data` stands for, or None if that has more than `max_bytes` bytes."""
    parts = []
    unread = memoryview(data)
    size = members = 0
    try:
        while unread:  # a gzip file may have several members, such as one for each record
            members += 1
            Limit.INPUTS.check(members, settings)
            decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes a gzip or a zlib header
            piece = _FIRST_PIECE
            while not decompressor.eof:
                if not (given := unread[:piece]):
                    raise zlib.error("it is cut short")
                parts.append(decompressor.decompress(given, max_bytes - size + 1))
                size += len(parts[-1])
                if size > max_bytes:
                    return None
                unread = unread[len(given) - len(decompressor.unused_data) :]
                piece = min(2 * piece, _MAX_PIECE)
    except zlib.error as error:
        raise InferenceError(f"The body cannot be expanded as its Content-Encoding says: {error}.") from None
    return b"".join(parts)
