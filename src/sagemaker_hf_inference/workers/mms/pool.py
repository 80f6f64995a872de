"""Workers that MMS starts and replaces. Each batch goes to MMS as one request."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path
from urllib.parse import urlencode

import psutil

from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.http_connection import Connection
from sagemaker_hf_inference.messages import Request
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.backend import Backend
from sagemaker_hf_inference.workers.mms import launch
from sagemaker_hf_inference.workers.mms.processes import family_of, holds_memory, sockets_of
from sagemaker_hf_inference.workers.pool import Deliver, Pool
from sagemaker_hf_inference.workers.sizing import Sizing
from sagemaker_hf_inference.workers.supervisor import Supervisor
from sagemaker_hf_inference.workers.worker import Worker

HANDLER = f"{__package__}.handler:handle"
_START_SECONDS = 120
_BYTES = {"Content-Type": "application/octet-stream"}


class MmsBackend(Backend):
    def __init__(self, supervisor: Supervisor, settings: Settings) -> None:
        super().__init__(supervisor)
        launch.require_mms(os.environ)
        self.pools: set[MmsPool] = set()
        self._settings = settings
        self._process: asyncio.subprocess.Process | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._process = await self.supervisor.spawn(*launch.prepare(self.supervisor.scratch, self._settings))
        self._watcher = asyncio.create_task(self._watch(self._process))

    async def until_started(self) -> None:
        await self.manage("GET", "/models")

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        await process.wait()
        self.give_up(StartupError("Multi Model Server has exited; see its log above for why.", 500))
        for pool in list(self.pools):
            pool.give_up(self.failure.result())

    async def manage(self, method: str, target: str) -> None:
        for _ in range(_START_SECONDS * 20):
            if self.failure.done():
                raise self.failure.result()
            try:
                with contextlib.closing(Connection(self.supervisor.scratch / launch.MANAGEMENT_SOCKET)) as connection:
                    status, body = await connection.call(method, target)
            except OSError:  # not listening yet
                await asyncio.sleep(0.05)
                continue
            if status >= 300:
                raise StartupError(f"Multi Model Server refused {method} {target}: {body.decode()}", 500)
            return
        raise StartupError(f"Multi Model Server did not start within {_START_SECONDS} s; see its log above.", 500)

    def pool(self, assignment: link.Assignment, sizing: Sizing) -> Pool:
        return MmsPool(assignment, sizing, self)

    async def stop(self) -> None:
        if self._watcher and self._process:
            self._watcher.cancel()
            await self.supervisor.end(self._process)


class MmsPool(Pool):
    def __init__(self, assignment: link.Assignment, sizing: Sizing, backend: MmsBackend) -> None:
        super().__init__(assignment, sizing, backend.supervisor)
        self._backend = backend
        self._socket = backend.supervisor.scratch / launch.INFERENCE_SOCKET
        # MMS puts the name in its metrics, but takes only some characters, and no name twice.
        is_usable = assignment.name.isalnum() and assignment.name.isascii() and not backend.pools
        self._name = assignment.name if is_usable else self._folder.name
        self._is_registered = False
        self._idle: list[Connection] = []
        backend.pools.add(self)

    async def _launch(self) -> None:
        if not self._is_registered:
            # The "model" is the folder with the front's socket, through which a worker learns of the real one.
            query = {"url": self._folder.name, "model_name": self._name, "handler": HANDLER, "initial_workers": 0}
            await self._backend.manage("POST", f"/models?{urlencode(query)}")
            self._is_registered = True
        await self._backend.manage("PUT", f"/models/{self._name}?min_worker={self.sizing.workers}&synchronous=false")

    async def _end_processes(self) -> None:
        for connection in self._idle:
            connection.close()
        family = family_of(self._folder)
        sockets = sockets_of(family)
        if self._is_registered and not self._backend.is_stopping:
            with contextlib.suppress(StartupError):
                await self._backend.manage("DELETE", f"/models/{self._name}")
        self._backend.pools.discard(self)
        # MMS sends them a signal that they ignore.
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        while any(map(holds_memory, family)):
            await asyncio.sleep(0.01)
        for path in sockets:
            Path(path).unlink(missing_ok=True)

    def _files_of(self, worker: Worker) -> list[Path]:
        """The named pipes through which MMS reads its output."""
        targets = [Path(os.path.realpath(f"/proc/{worker.pid}/fd/{number}")) for number in (1, 2)]
        return [target for target in targets if target.parent == self._supervisor.scratch.resolve()]

    async def run(self, worker: Worker, requests: list[Request], deliver: Deliver) -> None:
        """MMS picks the worker; `worker` only stands for one being free."""
        batch = link.Batch(next(self._batch_numbers), requests)
        answers = await self._in_time(self._post(batch), batch.number, list(self.workers))
        for index, response in enumerate(answers.responses):
            deliver(index, response)

    async def _post(self, batch: link.Batch) -> link.Answers | None:
        connection = self._idle.pop() if self._idle else Connection(self._socket)
        with contextlib.suppress(OSError):
            status, body = await connection.call("POST", f"/predictions/{self._name}", link.encode(batch), _BYTES)
            self._idle.append(connection)
            if status == 200 and isinstance(answers := link.decode(body), link.Answers):
                return answers
        await asyncio.sleep(0.05)  # for the worker's own socket to tell us what it had begun, and that it has gone
        return None
