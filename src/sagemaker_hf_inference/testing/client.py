"""The real front and the real handler, in the test's process."""

import asyncio
import json
import os
import queue
import threading
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import content_type_of
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.handler.isolation import ScriptState
from sagemaker_hf_inference.handler.service import HandlerService
from sagemaker_hf_inference.models import snapshot
from sagemaker_hf_inference.models.named_adapters import expecting, fetch_with_adapters
from sagemaker_hf_inference.server.http.app import create_app
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.server.models.served_model import Deployment, ServedModel, Version
from sagemaker_hf_inference.testing.pool import ThreadPool
from sagemaker_hf_inference.testing.responses import Response, call
from sagemaker_hf_inference.workers.link import Assignment
from sagemaker_hf_inference.workers.native import NativeBackend
from sagemaker_hf_inference.workers.process import open_service
from sagemaker_hf_inference.workers.supervisor import Supervisor

Result = TypeVar("Result")
Location = str | os.PathLike[str]


class Client:
    """Loads a model and its script as `sagemaker-hf serve` does, and sends requests to them with no socket.

    Hooks run on the CPU, and in the calling thread unless they are async. requirements.txt is not installed.
    """

    def __init__(
        self,
        model_or_folder: Location,
        code: Location | None = None,
        *,
        env: Mapping[str, object] | None = None,
        **flags: object,
    ) -> None:
        """Raises StartupError if the server would not start.

        `flags` are those of `serve`, such as task="text-ranking". `env` has variables, for settings or for the script,
        which are set while it runs.
        """
        texts = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in flags.items()}
        variables = {name: str(value) for name, value in (env or {}).items()}
        settings = Settings.read({**os.environ, **variables}, code=code, **texts).with_absolute_paths()
        with ExitStack() as resources:
            supervisor = resources.enter_context(closing(Supervisor()))
            files = snapshot.with_sources(fetch_with_adapters(os.fspath(model_or_folder), settings, supervisor.scratch))
            settings = expecting(settings, files)
            threads = settings.threads or hardware.cpu_count()
            assignment = Assignment(settings.name, files, settings, str(supervisor.scratch), threads)
            self._state, self._lock = ScriptState(files, variables), threading.Lock()
            with self._state.entered():
                service = open_service(assignment)
            resources.callback(service.hooks.loop.close)
            self._loop = _loop_in_thread(resources)
            version = Version(os.fspath(model_or_folder), files, supervisor.scratch, {})
            starting = self._start_front(assignment, version, service, supervisor)
            asyncio.run_coroutine_threadsafe(starting, self._loop).result()
            self._hooks = self._hooks_in_script()
            self._finalizer = weakref.finalize(self, resources.pop_all().close)

    @property
    def script(self) -> ModuleType | None:
        """The script's module, to patch what its hooks use."""
        script = self._model.current.version.files.script
        return self._state.modules.get(Path(script).stem) if script else None

    def invoke(
        self,
        body: Any,
        *,
        content_type: str | None = None,
        accept: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Response:
        """POST /invocations. A text or bytes go as they are, a Path as its file, and anything else as JSON."""
        named = {name: value for name, value in [("content-type", content_type), ("accept", accept)] if value}
        return self.request("POST", "/invocations", body, headers={**(headers or {}), **named})

    def invoke_together(self, bodies: Sequence[Any], *, headers: Mapping[str, str] | None = None) -> list[Response]:
        """Like `invoke`, for requests that arrive while the worker is busy, and so may share a batch."""

        async def send_all() -> list[Response]:
            self._pool.pause()
            calls = [asyncio.create_task(self._call("POST", "/invocations", body, headers)) for body in bodies]
            while len(self._model.queue) < sum(not one.done() for one in calls):
                await asyncio.sleep(0.001)
            self._pool.resume()
            return await asyncio.gather(*calls)

        return self._run(send_all())

    def request(self, method: str, path: str, body: Any = b"", *, headers: Mapping[str, str] | None = None) -> Response:
        """Call any route, such as /v1/chat/completions. `path` may have a query."""
        return self._run(self._call(method, path, body, headers))

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _start_front(
        self, assignment: Assignment, version: Version, service: HandlerService, supervisor: Supervisor
    ) -> None:
        name, settings = assignment.name, replace(assignment.settings, multi_model=False)
        self._pool = ThreadPool(assignment, supervisor, service)
        registry = Registry(NativeBackend(supervisor), settings)
        self._model = ServedModel(name, Deployment(version, self._pool), registry.metrics, registry.backend.give_up)
        registry.expect([name])
        registry.models[name], registry.has_started = self._model, True
        self._app = create_app(registry)

    def _call(
        self, method: str, path: str, body: Any, headers: Mapping[str, str] | None
    ) -> Coroutine[Any, Any, Response]:
        data, content_type = _encoded(body)
        given = {name.lower(): value for name, value in (headers or {}).items()}
        return call(self._app, method.upper(), path, data, {"content-type": content_type} | given)

    def _hooks_in_script(self) -> dict[str, object]:
        assert self._model.description
        return {name: getattr(self.script, name, None) for name in self._model.description.steps.values()}

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        patched = [name for name, hook in self._hooks_in_script().items() if hook is not self._hooks[name]]
        if patched or not self._finalizer.alive:
            work.close()
            advice = f"{', '.join(patched)} was bound at start-up, as in the server. Patch what it calls instead."
            raise RuntimeError(advice if patched else "This Client has been closed.")
        with self._lock, self._state.entered():
            self._pool.work_until(done := asyncio.run_coroutine_threadsafe(work, self._loop))
        return done.result()


def _encoded(body: Any) -> tuple[bytes, str]:
    """A body's bytes, and the content type that it seems to have."""
    if isinstance(body, Path):
        return (data := body.read_bytes()), content_type_of_file(body, data)
    if isinstance(body, str):
        return (data := body.encode()), content_type_of_file(None, data)
    if isinstance(body, bytes):
        return body, content_type_of(None, body).name
    return json.dumps(body).encode(), media_types.JSON


def _loop_in_thread(resources: ExitStack) -> asyncio.AbstractEventLoop:
    """An event loop for the front, apart from the hooks, which may run one of their own."""
    started: queue.SimpleQueue[asyncio.AbstractEventLoop] = queue.SimpleQueue()
    is_closed = asyncio.Event()

    async def main() -> None:  # anyio ends the helper processes with the main task, or else with the first request
        started.put(asyncio.get_running_loop())
        await is_closed.wait()

    threading.Thread(target=asyncio.run, args=[main()], daemon=True).start()
    loop = started.get()
    resources.callback(loop.call_soon_threadsafe, is_closed.set)
    return loop
