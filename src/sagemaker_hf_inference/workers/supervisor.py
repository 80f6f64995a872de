"""Owns all that a server leaves on the machine: its child processes and its scratch folder."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

from sagemaker_hf_inference.core.errors import StartupError

_MAX_SCRATCH_PATH = 60  # a Unix socket's whole path must fit in about 100 bytes


class Supervisor:
    def __init__(self, *, output: int | None = None) -> None:
        """`output` is the file descriptor for the children's standard output, if not ours."""
        self._output = output
        self._numbers = count()
        try:
            base = tempfile.gettempdir()
            self.scratch = Path(tempfile.mkdtemp(prefix="smhf-", dir=base if len(base) < _MAX_SCRATCH_PATH else "/tmp"))
        except OSError as error:
            advice = f"Name one in TMPDIR, with a path of fewer than {_MAX_SCRATCH_PATH} characters."
            raise StartupError(f"There is no folder for temporary files ({error}). {advice}") from None
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")), str(self.scratch)]
        pipe = subprocess.PIPE  # its output ends when it does
        self._reaper = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)
        self._reaper.wait()  # for the process that it forks from

    def new_folder(self) -> Path:
        folder = self.scratch / f"m{next(self._numbers)}"
        folder.mkdir()
        return folder

    async def spawn(self, command: Sequence[str], environ: Mapping[str, str]) -> asyncio.subprocess.Process:
        """Start a process in a group of its own, which spares it the terminal's Ctrl-C while we drain."""
        process = await asyncio.create_subprocess_exec(
            *command,
            env={**environ, "TMPDIR": str(self.scratch)},
            cwd=self.scratch,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            start_new_session=True,
        )
        self._tell_reaper(f"+{process.pid}")
        return process

    async def end(self, process: asyncio.subprocess.Process) -> None:
        """End a process with all that it started, and wait until its memory is free."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        self._tell_reaper(f"-{process.pid}")
        await process.wait()

    @contextlib.contextmanager
    def watching(self, group: int) -> Iterator[None]:
        """Have a process group that was started elsewhere end with the server."""
        self._tell_reaper(f"+{group}")
        try:
            yield
        finally:
            self._tell_reaper(f"-{group}")

    def close(self) -> None:
        self._reaper.communicate()

    def release(self) -> None:
        """Like `close`, without the wait, which a forked child of a user's own process could make endless."""
        for pipe in filter(None, (self._reaper.stdin, self._reaper.stdout)):
            pipe.close()

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin
        with contextlib.suppress(OSError, ValueError):
            self._reaper.stdin.write(f"{line}\n".encode())
