"""Expand a gzip or deflate body, in time that grows only with its size."""

import zlib

from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Limit
from sagemaker_hf_inference.settings import Settings

ENCODINGS = ("gzip", "x-gzip", "deflate")

# zlib copies whatever it was given beyond a member's end, so it gets little at first and more as the member goes on.
_FIRST_PIECE, _MAX_PIECE = 256, 2**20


def expand(data: bytes, max_bytes: int, settings: Settings) -> bytes | None:
    """The body that `data` stands for, or None if that has more than `max_bytes` bytes."""
    parts, view, size, members = [], memoryview(data), 0, 0
    try:
        while view:  # a gzip file may have several members, such as one for each record
            Limit.INPUTS.check(members := members + 1, settings)
            expander, piece = zlib.decompressobj(zlib.MAX_WBITS | 32), _FIRST_PIECE
            while not expander.eof:
                if not (given := view[:piece]):
                    raise zlib.error("it is cut short")
                parts.append(expander.decompress(given, max_bytes - size + 1))
                if (size := size + len(parts[-1])) > max_bytes:
                    return None
                view, piece = view[len(given) - len(expander.unused_data) :], min(2 * piece, _MAX_PIECE)
    except zlib.error as error:
        raise InferenceError(f"The body cannot be expanded as its Content-Encoding says: {error}.") from None
    return b"".join(parts)
