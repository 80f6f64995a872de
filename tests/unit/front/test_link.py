import asyncio
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from sagemaker_hf_inference.core.messages import Request, Streamed
from sagemaker_hf_inference.workers import link

MESSAGES = [
    link.Hello(1),
    link.Submit({2: Request("id", bytes(range(256)), {"accept": "é"})}),
    link.Events([Streamed(2, b""), Streamed(3, b"a")]),
]
FRAMES = b"".join(map(link.frame, MESSAGES))


@pytest.fixture
def listener():
    """A socket's path must be short, which pytest's folders are not."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/{link.SOCKET_NAME}")
        server.listen()
        yield server, Path(folder)


@pytest.mark.anyio
async def test_the_front_never_takes_part_of_a_frame_for_a_message():
    for length in range(len(FRAMES) + 1):
        reader, received = asyncio.StreamReader(), []
        reader.feed_data(FRAMES[:length])
        reader.feed_eof()
        while (message := await link.read(reader)) is not None:
            received.append(message)
        ends = [len(b"".join(map(link.frame, MESSAGES[: count + 1]))) for count in range(len(MESSAGES))]
        assert received == MESSAGES[: sum(end <= length for end in ends)]


def test_a_worker_reads_frames_that_come_a_byte_at_a_time(listener):
    server, folder = listener
    worker = link.WorkerEnd(folder)
    with server.accept()[0] as front:
        assert not worker.has_message()
        sender = threading.Thread(target=lambda: [front.send(bytes([byte])) for byte in FRAMES])
        sender.start()
        assert [worker.receive() for _ in MESSAGES] == MESSAGES
        sender.join()


def test_a_worker_exits_when_the_front_has_gone(listener):
    server, folder = listener
    code = f"import pathlib, sys, {link.__name__} as m; m.WorkerEnd(pathlib.Path(sys.argv[1])).receive()"
    with subprocess.Popen([sys.executable, "-c", code, folder]) as worker:
        with server.accept()[0] as front:
            front.sendall(FRAMES[:3])
        assert worker.wait(30) == 0
