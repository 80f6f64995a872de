"""One worker, as the front sees it."""

import asyncio
import contextlib
import os
import signal
import time
from pathlib import Path

from sagemaker_hf_inference.workers import link


class WorkerLostError(Exception):
    def __init__(self, *, had_begun: bool, timed_out: bool) -> None:
        self.had_begun, self.timed_out = had_begun, timed_out


class Worker:
    def __init__(self, pid: int, index: int, writer: asyncio.StreamWriter) -> None:
        self.pid, self.index = pid, index
        self.started = time.time()
        self.is_ready = False
        self.batch_begun: int | None = None
        self.temporary_files: list[Path] = []
        self.inbox: asyncio.Queue[link.Message | None] = asyncio.Queue(maxsize=4)
        self._writer = writer

    def send(self, message: link.Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(link.frame(message))

    def kill(self) -> None:
        self.is_ready = False
        if not self._writer.is_closing():  # once it has gone, its pid may be another process's
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
