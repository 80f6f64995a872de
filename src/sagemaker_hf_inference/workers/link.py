"""What the front and a worker say to each other over a Unix socket. The socket's end tells of either one's death."""

import asyncio
import os
import select
import socket
import struct
from contextlib import suppress
from pathlib import Path

import msgspec

from sagemaker_hf_inference.core.messages import Description, Event, Request
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import LocalModel

SOCKET_NAME = "front.sock"
LENGTH = struct.Struct("!Q")
_MAX_WAIT_SECONDS = 3600


class Hello(msgspec.Struct, tag=True):
    pid: int


class Assignment(msgspec.Struct, tag=True):
    name: str
    model: LocalModel
    settings: Settings
    scratch: str | None
    threads: int
    gpus: tuple[str, ...] = ()  # the only ones that it may see
    index: int = 0
    neuron_cores: int = 0


class Ready(msgspec.Struct, tag=True):
    description: Description
    batch_size: int  # the requests that it takes when it holds none


class Failed(msgspec.Struct, tag=True):
    message: str
    status: int


class Submit(msgspec.Struct, tag=True):
    """Requests by their numbers, which all later frames about them name. No number is used twice."""

    requests: dict[int, Request]


class Taken(msgspec.Struct, tag=True):
    """A worker has begun on a `Submit`. It tells requests that ended a worker from those sent to one already dying."""

    numbers: list[int]


class Room(msgspec.Struct, tag=True):
    """How many more requests a busy worker can take. It also shows that the worker makes progress."""

    count: int


class Cancel(msgspec.Struct, tag=True):
    number: int


class Credit(msgspec.Struct, tag=True):
    """So much of a stream has been read, and may be made anew."""

    number: int
    size: int


class Release(msgspec.Struct, tag=True):
    """No more requests come by the link, so the worker may return from MMS's call."""


class Events(msgspec.Struct, tag=True):
    """What one time slice has brought."""

    events: list[Event]


Message = Hello | Assignment | Ready | Failed | Submit | Taken | Room | Cancel | Credit | Release | Events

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


class WorkerEnd:
    """A worker's end of the link. It has nothing to do without the front, and exits when that has gone."""

    def __init__(self, folder: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(str(folder / SOCKET_NAME))
        self._poll = select.poll()  # unlike select(), it takes any descriptor, however many files a script has open
        self._poll.register(self._socket, select.POLLIN)
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._poll.register(self._woken, select.POLLIN)
        # A hook's forked child would otherwise keep the socket open, and hide the worker's death.
        os.register_at_fork(after_in_child=self._socket.close)

    def send(self, message: Message) -> None:
        try:
            self._socket.sendall(frame(message))
        except OSError:
            os._exit(0)

    def receive(self) -> Message:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        return decode(self._read(length))

    def has_message(self, seconds: float | None = 0) -> bool:
        """Whether a message arrives within so many seconds, and before a call of `wake`."""
        ready = dict(self._poll.poll(None if seconds is None else min(seconds, _MAX_WAIT_SECONDS) * 1000))
        if ready.pop(self._woken, None):
            os.read(self._woken, 2**16)
        return bool(ready)

    def stirs_within(self, seconds: float) -> bool:
        """Whether `has_message` would return within so many seconds."""
        return bool(self._poll.poll(seconds * 1000))

    def wake(self) -> None:
        """From any thread: end the wait in `has_message`, or else the next one."""
        with suppress(BlockingIOError):
            os.write(self._waker, b".")

    def _read(self, length: int) -> bytearray:
        buffer, filled = bytearray(length), 0
        with suppress(OSError):
            while filled < length and (count := self._socket.recv_into(memoryview(buffer)[filled:])):
                filled += count
        if filled < length:
            os._exit(0)
        return buffer
