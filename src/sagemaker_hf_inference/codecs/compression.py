"""Expand a gzip or deflate body, in time that grows only with its size."""

import zlib

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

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
