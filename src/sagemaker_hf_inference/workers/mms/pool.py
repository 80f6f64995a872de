"""Workers that MMS starts and replaces. A batch goes to MMS as one request, and those that follow it by the link."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from weakref import WeakKeyDictionary

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.http_connection import Connection
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.mms import launch
from sagemaker_hf_inference.workers.pool import Backend, Pool
from sagemaker_hf_inference.workers.sizing import Sizing
from sagemaker_hf_inference.workers.supervisor import Supervisor
from sagemaker_hf_inference.workers.worker import GRACE_SECONDS, Entry, LostRequest, Worker

HANDLER = f"{__package__}.handler:handle"
_START_SECONDS, _POLL_SECONDS = 120, 0.01
_LINK_DELAY_SECONDS = 0.05
_LINGER_SECONDS = 0.1  # for the next request, before a worker returns to MMS; the trip through that takes a millisecond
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
        for _ in range(int(_START_SECONDS / _POLL_SECONDS)):
            if self.failure.done():
                raise self.failure.result()
            try:
                with contextlib.closing(Connection(self.supervisor.scratch / launch.MANAGEMENT_SOCKET)) as connection:
                    status, body = await connection.call(method, target)
            except OSError:  # not listening yet
                await asyncio.sleep(_POLL_SECONDS)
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


@dataclass
class _Call:
    """A batch on its way through MMS, which picks the worker."""

    entries: dict[int, Entry]
    taker: asyncio.Future[Worker]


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
        self._in_transit: dict[int, _Call] = {}  # by the first number of each
        self._posts: set[asyncio.Task[None]] = set()
        # The workers that are in a call from MMS; each idle one with the timer that will end its call.
        self._in_call: WeakKeyDictionary[Worker, asyncio.TimerHandle | None] = WeakKeyDictionary()
        backend.pools.add(self)

    async def _launch(self, workers: int) -> None:
        if not self._is_registered:
            # The "model" is the folder with the front's socket, through which a worker learns of the real one.
            query = {"url": self._folder.name, "model_name": self._name, "handler": HANDLER, "initial_workers": 0}
            await self._backend.manage("POST", f"/models?{urlencode(query)}")
            self._is_registered = True
        await self._backend.manage("PUT", f"/models/{self._name}?min_worker={workers}&synchronous=false")

    async def _end_processes(self) -> None:
        for post in self._posts:
            post.cancel()
        for connection in self._idle:
            connection.close()
        family = launch.processes_of(self._folder)
        sockets = launch.sockets_of(family)
        if self._is_registered and not self._backend.is_stopping:
            with contextlib.suppress(StartupError):
                await self._backend.manage("DELETE", f"/models/{self._name}")
        self._backend.pools.discard(self)
        await launch.kill(family)
        for path in sockets:
            path.unlink(missing_ok=True)

    def _files_of(self, worker: Worker) -> list[Path]:
        """The named pipes through which MMS reads its output."""
        targets = [Path(os.path.realpath(f"/proc/{worker.pid}/fd/{number}")) for number in (1, 2)]
        return [target for target in targets if target.parent == self._supervisor.scratch.resolve()]

    def with_room(self) -> list[Worker]:
        """The workers with room, less one that waits for MMS for each batch that MMS has yet to hand over."""
        workers = super().with_room()
        spoken_for = [worker for worker in workers if worker not in self._in_call][: len(self._in_transit)]
        left = (worker for worker in workers if worker not in spoken_for)
        return sorted(left, key=lambda worker: (len(worker.held), worker not in self._in_call))

    def entries(self) -> Iterator[Entry]:
        yield from super().entries()
        for call in self._in_transit.values():
            yield from call.entries.values()

    def submit(self, worker: Worker, entries: Sequence[Entry]) -> None:
        """Reach a worker that is in a call by its link. Any other stands for whichever MMS picks."""
        if worker in self._in_call:
            if release := self._in_call[worker]:
                release.cancel()
            self._in_call[worker] = None
            super().submit(worker, entries)
            return
        call = _Call(self._numbered(entries), asyncio.get_running_loop().create_future())
        self._in_transit[min(call.entries)] = call
        self._posts.add(post := asyncio.create_task(self._post(call)))
        post.add_done_callback(self._posts.discard)

    def _receive(self, worker: Worker, message: link.Message) -> None:
        if isinstance(message, link.Taken):
            self._in_call.setdefault(worker, None)
            if call := self._in_transit.pop(min(message.numbers), None):
                worker.hold(call.entries)
                call.taker.set_result(worker)
        super()._receive(worker, message)
        if not worker.held and worker in self._in_call and not self._in_call[worker]:
            self._in_call[worker] = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._release, worker)

    def _release(self, worker: Worker) -> None:
        del self._in_call[worker]
        worker.send(link.Release())

    async def _post(self, call: _Call) -> None:
        """Carry a batch through MMS, and deal with whatever of it that leaves unanswered."""
        timeout = self.assignment.settings.timeout
        reply: asyncio.Future[Any] = asyncio.ensure_future(self._call_mms(call))
        try:
            await asyncio.wait(
                [reply, call.taker], timeout=timeout + GRACE_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if timed_out := not (reply.done() or call.taker.done()):  # MMS gave it to a worker that hangs
                if len(idle := [worker for worker in self.ready if worker not in self._in_call]) == 1:
                    idle[0].kill()
            elif not await reply:
                await asyncio.wait([call.taker], timeout=_LINK_DELAY_SECONDS)  # the link may be a moment behind MMS
                if call.taker.done():
                    call.taker.result().kill()
        finally:
            reply.cancel()
        if not call.taker.done():
            del self._in_transit[min(call.entries)]
            self.listener.on_losses([LostRequest(entry, timed_out=timed_out) for entry in call.entries.values()])
            self._announce()

    async def _call_mms(self, call: _Call) -> bool:
        """Post a batch, and say whether its worker returned as it should, which is once it has been released."""
        connection = self._idle.pop() if self._idle else Connection(self._socket)
        request = link.encode(link.Submit({number: entry.request for number, entry in call.entries.items()}))
        with contextlib.suppress(OSError):
            status, _ = await connection.call("POST", f"/predictions/{self._name}", request, _BYTES)
            self._idle.append(connection)
            return status == 200
        return False
