"""The worker's end of the link."""

import os
import select
import socket
from pathlib import Path

from sagemaker_hf_inference.workers.link import LENGTH, SOCKET_NAME, Message, decode, frame

_MAX_WAIT_SECONDS = 3600


class WorkerLink:
    """The worker's end. A worker has nothing to do without the front, and exits when that has gone."""

    def __init__(self, folder: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(str(folder / SOCKET_NAME))
        self._poll = select.poll()  # unlike select(), it takes any descriptor, however many files a script has open
        self._poll.register(self._socket, select.POLLIN)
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
        """Whether a message arrives within so many seconds."""
        return bool(self._poll.poll(None if seconds is None else min(seconds, _MAX_WAIT_SECONDS) * 1000))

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
