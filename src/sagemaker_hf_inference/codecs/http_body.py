"""Read HTML forms, multipart and URL-encoded."""

import binascii
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from python_multipart.multipart import MultipartParser, parse_options_header

from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

_TRANSFER_DECODERS: dict[bytes, Callable[..., bytes]] = {
    b"base64": binascii.a2b_base64,
    b"quoted-printable": binascii.a2b_qp,
}
_WHOLE_ESCAPES = re.compile(rb".{1,65536}[^%]*", re.DOTALL)


@dataclass
class Field:
    content: bytes
    content_type: str


@dataclass
class _Part:
    headers: dict[bytes, bytes] = field(default_factory=dict)
    content: bytearray = field(default_factory=bytearray)


def read_multipart(body: bytes, content_type: MediaType, settings: Settings) -> dict[str, Field]:
    """A form's fields by name. A form that is cut short, or has a name twice, is refused.

    A name that ends in [] may be repeated, and its values are joined by commas.
    """
    has_bare_line_ends = b"\r\n" not in body  # as a form written by hand does
    fields: dict[str, Field] = {}
    try:
        boundary = content_type.parameter("boundary") or ""
        for part in _parts(body.replace(b"\n", b"\r\n") if has_bare_line_ends else body, boundary, settings):
            disposition = parse_options_header(part.headers.get(b"content-disposition"))[1]
            name = disposition.get(b"name", b"").decode(errors="replace")
            if name in fields and not name.endswith("[]"):
                raise ValueError("two fields have the same name")
            content = part.content.replace(b"\r\n", b"\n") if has_bare_line_ends else part.content
            decode = _TRANSFER_DECODERS.get(part.headers.get(b"content-transfer-encoding", b"").lower(), bytes)
            earlier = fields[name].content + b"," if name in fields else b""
            fields[name] = Field(earlier + decode(content), part.headers.get(b"content-type", b"").decode("latin-1"))
    except ValueError:  # the parser's errors are of this kind, and may quote the body
        raise InferenceError(
            "The form cannot be read: it is cut short, lacks its boundary, or has a name twice. "
            "Send one field named data, or the body as it is."
        ) from None
    return fields


def _parts(body: bytes, boundary: str, settings: Settings) -> list[_Part]:
    parts: list[_Part] = []
    name, value, has_ended = bytearray(), bytearray(), False

    def begin_part() -> None:
        parts.append(_Part())
        Limit.FORM_FIELDS.check(len(parts), settings)

    def end_header() -> None:
        parts[-1].headers[bytes(name).lower()] = bytes(value).strip()
        del name[:], value[:]

    def end_form() -> None:
        nonlocal has_ended
        has_ended = True

    parser = MultipartParser(
        boundary,
        {
            "on_part_begin": begin_part,
            "on_header_field": lambda data, start, end: name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: value.extend(data[start:end]),
            "on_header_end": end_header,
            "on_part_data": lambda data, start, end: parts[-1].content.extend(data[start:end]),
            "on_end": end_form,
        },
    )
    parser.write(body)
    if not (boundary and parts and has_ended):
        raise ValueError("the form is not whole")
    return parts


def read_url_encoded(value: bytes) -> bytes:
    """Undo a field's escapes, in pieces, since the standard function makes an object of each."""
    return b"".join(unquote_to_bytes(piece[0].replace(b"+", b" ")) for piece in _WHOLE_ESCAPES.finditer(value))


ENCODINGS = ("gzip", "x-gzip", "deflate")

# zlib copies whatever it was given beyond a member's end, so it gets little at first and more as the member goes on.
_FIRST_PIECE, _MAX_PIECE = 256, 2**20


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
