"""What the front and a worker say to each other over a Unix socket. The socket's end tells of either one's death."""

import asyncio
import os
import select
import socket
import struct
from pathlib import Path

import msgspec

from sagemaker_hf_inference.messages import Description, Request, Response
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.settings import Settings

SOCKET_NAME = "front.sock"
_LENGTH = struct.Struct("!Q")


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
    buffer = bytearray(_LENGTH.size)
    _ENCODER.encode_into(message, buffer, _LENGTH.size)
    _LENGTH.pack_into(buffer, 0, len(buffer) - _LENGTH.size)
    return buffer


async def read(reader: asyncio.StreamReader) -> Message | None:
    """The next message, or None when the worker has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return decode(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, OSError):
        return None


class WorkerLink:
    """The worker's end. A worker has nothing to do without the front, and exits when that has gone."""

    def __init__(self, folder: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(str(folder / SOCKET_NAME))
        # A hook's forked child would otherwise keep the socket open, and hide the worker's death.
        os.register_at_fork(after_in_child=self._socket.close)

    def send(self, message: Message) -> None:
        try:
            self._socket.sendall(frame(message))
        except OSError:
            os._exit(0)

    def receive(self) -> Message:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return decode(self._read(length))

    def has_message(self) -> bool:
        return bool(select.select([self._socket], [], [], 0)[0])

    def _read(self, length: int) -> bytearray:
        buffer, filled = bytearray(length), 0
        while filled < length:
            try:
                count = self._socket.recv_into(memoryview(buffer)[filled:])
            except OSError:
                count = 0
            if count == 0:
                os._exit(0)
            filled += count
        return buffer
