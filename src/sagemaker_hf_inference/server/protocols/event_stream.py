"""AWS's event stream encoding, in which SageMaker's runtime sends a streamed answer."""

import struct
import zlib

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_STRING = 7  # the type of an event's header


def payload_part(payload: bytes) -> bytes:
    """One message of AWS's event stream encoding."""
    fields = {b":event-type": b"PayloadPart", b":message-type": b"event"}
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack("!BH", _STRING, len(v)) + v for name, v in fields.items()
    )
    prelude = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack("!I", zlib.crc32(message))
