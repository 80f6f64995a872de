"""A registry whose workers are objects in the test. They speak the real link, over real sockets, when told to."""

import asyncio
import itertools
import time
from collections import Counter
from contextlib import asynccontextmanager, closing

from msgspec.structs import replace

from sagemaker_hf_inference.core.messages import (
    Answered,
    Description,
    Ended,
    Mode,
    Request,
    Response,
    Sharing,
    Started,
    Streamed,
)
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.native import NativeBackend, NativePool
from sagemaker_hf_inference.workers.supervisor import Supervisor

_pids = itertools.count(2**30)  # above any real one, so that the front's kill reaches no process


async def until(condition):
    """Run the event loop until `condition` holds. The test's clock stands still, so this one counts real time."""
    deadline = time.perf_counter() + 20
    while not (result := condition()):
        assert time.perf_counter() < deadline, "it never happened"
        await asyncio.sleep(0)
        time.sleep(0.0002)
    return result


async def settle():
    """Let all that is ready run, before a test asserts that something has not happened."""
    for _ in range(50):
        await asyncio.sleep(0)


async def result_of(awaitable):
    task = asyncio.ensure_future(awaitable)
    await until(task.done)
    return task.result()


class Clock:
    """Stands in for time.monotonic, which the event loop's timers read too."""

    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    async def advance(self, seconds):
        await settle()
        self.now += seconds
        await settle()


class FakeWorker:
    def __init__(self, backend, folder):
        self.pid, self.held, self.cancelled, self.credit, self.assignment = next(_pids), {}, [], Counter(), None
        self._numbers = {}
        self._task = asyncio.create_task(self._run(backend, folder))

    async def _run(self, backend, folder):
        reader, self._writer = await asyncio.open_unix_connection(folder / link.SOCKET_NAME)
        with closing(self._writer):
            self.send(link.Hello(self.pid))
            self.assignment = await link.read(reader)
            await backend.may_load.wait()
            if backend.load_failure:
                self.send(link.Failed(backend.load_failure, 500))
                return
            mode = Mode(Sharing.BATCHED if backend.batches else Sharing.ALONE, "the test says so")
            mode = replace(mode, awaits=backend.awaits)
            self.send(link.Ready(Description(None, {}, None, None, mode), 32 if backend.batches else 1))
            while (message := await link.read(reader)) is not None:
                self._receive(message)

    def _receive(self, message):
        if isinstance(message, link.Submit):
            self.send(link.Taken(list(message.requests)))
            self._numbers |= {request.id: number for number, request in message.requests.items()}
            self.held |= {request.id: request for request in message.requests.values()}
            return
        name = next(name for name, number in self._numbers.items() if number == message.number)
        if isinstance(message, link.Credit):
            self.credit[name] += message.size
        elif name not in self.cancelled:
            self.cancelled.append(name)

    @property
    def is_alive(self):
        return not self._task.done()

    def send(self, message):
        self._writer.write(link.frame(message))

    def answer(self, *names):
        """Answer each request with its own body."""
        self.send(link.Events([Answered(self._numbers[one], Response(200, self.held.pop(one).body)) for one in names]))

    def answer_all(self):
        self.answer(*self.held)

    def offer_room(self, count=32):
        self.send(link.Room(count))

    def start_stream(self, name):
        self.send(link.Events([Started(self._numbers[name], Response(200, b""))]))

    def push(self, name, piece):
        self.send(link.Events([Streamed(self._numbers[name], piece)]))

    def end_stream(self, name):
        self.send(link.Events([Ended(self._numbers[name])]))
        del self.held[name]

    def die(self):
        self._task.cancel()


class FakePool(NativePool):
    def __init__(self, assignment, sizing, backend):
        super().__init__(assignment, sizing, backend.supervisor)
        self._backend, self._fakes = backend, []
        backend.pools.append(self)

    async def _launch(self, workers):
        while len(self._fakes) < workers:
            self.add_worker()

    def add_worker(self):
        self._fakes.append(FakeWorker(self._backend, self._folder))
        return self._fakes[-1]

    @property
    def fakes(self):
        return [worker for worker in self._fakes if worker.is_alive]

    async def _end_processes(self):
        for worker in self._fakes:
            worker.die()


class FakeBackend(NativeBackend):
    def __init__(self, supervisor):
        super().__init__(supervisor)
        self.awaits = False
        self.pools, self.batches, self.load_failure, self.may_load = [], True, None, asyncio.Event()
        self.may_load.set()

    def pool(self, assignment, sizing):
        return FakePool(assignment, sizing, self)


class Front:
    """One model, named "m", and the ways in which a test calls it."""

    def __init__(self, registry, folder):
        self.registry, self.backend, self.folder = registry, registry.backend, folder

    async def load(self, *, batches=True, **settings):
        self.backend.batches = batches
        await result_of(self.registry.load("m", str(self.folder), Settings(**{"workers": 1} | settings)))
        return self.backend.pools[-1].fakes[0]

    @property
    def model(self):
        return self.registry.named("m")

    def call(self, name, body=None, pin=None):
        return asyncio.create_task(self.model.answer(Request(name, body or name.encode()), pin))

    async def open_stream(self, worker, name):
        call = self.call(name)
        await until(lambda: name in worker.held)
        worker.start_stream(name)
        return await result_of(call)


@asynccontextmanager
async def open_front(folder):
    with closing(Supervisor()) as supervisor:
        registry = Registry(FakeBackend(supervisor), Settings())
        registry.has_started = True
        try:
            yield Front(registry, folder)
        finally:
            await registry.close()
            await settle()
