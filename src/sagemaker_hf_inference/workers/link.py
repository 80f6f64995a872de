"""What the front and a worker say to each other over a Unix socket. The socket's end tells of either one's death."""

import asyncio
import struct

import msgspec

from sagemaker_hf_inference.messages import Description, Request, Response
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.settings import Settings

SOCKET_NAME = "front.sock"
LENGTH = struct.Struct("!Q")


class Hello(msgspec.Struct, tag=True):
    pid: int


class Assignment(msgspec.Struct, tag=True):
    name: str
    model: LocalModel
    settings: Settings
    scratch: str | None
    threads: int
    gpu: int | None = None
    index: int = 0
    neuron_cores: int = 0


class Ready(msgspec.Struct, tag=True):
    description: Description


class Failed(msgspec.Struct, tag=True):
    message: str
    status: int


class Batch(msgspec.Struct, tag=True):
    number: int
    requests: list[Request]


class Began(msgspec.Struct, tag=True):
    """Tells a batch that ended its worker from one that was sent to a worker already dying."""

    number: int


class Answers(msgspec.Struct, tag=True):
    responses: list[Response]
    streaming: list[int] = []  # the bodies of these follow in turn, each as chunks and an end


class Chunk(msgspec.Struct, tag=True):
    data: bytes


class End(msgspec.Struct, tag=True):
    error: str | None = None


class Cancel(msgspec.Struct, tag=True):
    number: int
    index: int


Message = Hello | Assignment | Ready | Failed | Batch | Began | Answers | Chunk | End | Cancel

_ENCODER = msgspec.msgpack.Encoder()
encode = _ENCODER.encode
decode = msgspec.msgpack.Decoder(Message).decode


def frame(message: Message) -> bytearray:
    """A message behind its length, in one buffer, as copying a large body holds up the front."""
    buffer = bytearray(LENGTH.size)
    _ENCODER.encode_into(message, buffer, LENGTH.size)
    LENGTH.pack_into(buffer, 0, len(buffer) - LENGTH.size)
    return buffer


async def read(reader: asyncio.StreamReader) -> Message | None:
    """The next message, or None when the worker has gone."""
    try:
        (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        return decode(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, OSError):
        return None
