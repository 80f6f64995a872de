"""The models that a server holds by name, and the changes to them: load, reload, scale and unload."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sagemaker_hf_inference.core import libraries
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.core.messages import Description
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.models.deployer import Deployer, Tune
from sagemaker_hf_inference.server.models.served_model import Deployment, ServedModel
from sagemaker_hf_inference.server.telemetry import Metrics
from sagemaker_hf_inference.workers.mms.pool import MmsBackend
from sagemaker_hf_inference.workers.native import NativeBackend
from sagemaker_hf_inference.workers.pool import Backend
from sagemaker_hf_inference.workers.supervisor import Supervisor

logger = logging.getLogger(__name__)

_UNLOAD_SECONDS = 20  # for requests that a model has accepted
_SWITCH_SECONDS = 5  # that a change waits for the old workers to end; they may take as long as they need


class Registry:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self.settings = backend, settings
        self.metrics = Metrics()
        self.models: dict[str, ServedModel] = {}
        self.own_names: list[str] = []  # of the models that the server was started for
        self.has_started = False
        self._was_started_for_one = False
        self._deployer = Deployer(backend)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._retiring: dict[Deployment, asyncio.Task[Any]] = {}
        self._changing: dict[str, asyncio.Event] = {}

    @property
    def is_healthy(self) -> bool:
        """Whether the server's own models can answer. Trouble in another must not get the instance replaced."""
        return self.has_started and all(self.models[name].is_healthy for name in self.own_names)

    @property
    def main_name(self) -> str | None:
        """The model that answers a request which names none. Among several, a guess would give wrong answers."""
        return self.own_names[0] if self._was_started_for_one and self.own_names else None

    def expect(self, names: Sequence[str]) -> None:
        """Note the models that the server is started for."""
        self.own_names, self._was_started_for_one = list(names), len(names) == 1

    def default_model(self, suits: Callable[[Description], bool] | None = None) -> ServedModel:
        """The model for a call that names none: the server's only one, or the only one that `suits` the route."""
        if self.main_name or not self.has_started:
            return self.named(self.main_name or "")
        if not self.models:
            port = "" if self.settings.multi_model else " on the management port"
            raise InferenceError(f"No model is loaded. Load one with POST /models{port}.", 404)
        if suits:
            suitable = [one for one in self.models.values() if one.description and suits(one.description)]
            if len(suitable) == 1:
                return suitable[0]
            # A script's own model has no task, and may suit it too.
            if not suitable and all(one.description and one.description.task for one in self.models.values()):
                raise InferenceError(f"No loaded model has a task for this route. Loaded: {self.listed()}.", 404)
        ways = 'in the path, as in POST /models/NAME/invoke, by "model" on OpenAI\'s routes, or by TargetModel'
        raise InferenceError(f"Name the model: {ways}. Loaded: {self.listed()}.", 404)

    def named(self, name: str, version: str | None = None) -> ServedModel:
        if (model := self.models.get(name)) is None:
            if not self.has_started or name in self._changing:
                raise InferenceError("The model is still loading. Try again shortly.", 503)
            raise InferenceError(f"There is no model {name[:100]!r}. Loaded: {self.listed()}.", 404)
        if version is not None and not is_same_version(version, model.version):
            raise InferenceError(f"{name} has no version {version[:20]}. Its version is {model.version}.", 404)
        return model

    def listed(self) -> str:
        """The models' names, for a message."""
        return listed(list(self.models), 5) or "none"

    def require_settled(self, name: str) -> None:
        if name in self._changing:
            raise InferenceError(f"{name[:100]!r} is being loaded, scaled or unloaded. Try again shortly.", 409)

    async def load(self, name: str, source: str, settings: Settings, tune: Tune | None = None) -> ServedModel:
        """Load a new model, and wait until all its workers can answer. Raises StartupError if they cannot."""
        if name in self.models or name in self._changing:
            raise InferenceError(f"A model named {name[:100]!r} is there already. Unload it first.", 409)
        async with self._change(name):
            deployment = await self._deployer.deploy(name, source, settings, tune=tune)
            self.models[name] = ServedModel(name, deployment, self.metrics, partial(self._lose, name))
        _log_steps(deployment)
        return self.models[name]

    async def replace(self, name: str, source: str, settings: Settings) -> ServedModel:
        """Switch a model to a new version once that is ready, so that answers go on, and a failure changes nothing."""
        model = self.named(name)
        async with self._change(name):
            settings = replace(settings, expect_adapters=settings.expect_adapters or model.settings.expect_adapters)
            deployment = await self._deployer.deploy(name, source, settings, replaces=model.current)
            retiring = self._switch(model, deployment)
        _log_steps(deployment)
        logger.info("Switched %r to the new version", name)
        await asyncio.wait([retiring], timeout=_SWITCH_SECONDS)
        return model

    async def reload(self, name: str) -> None:
        """Replace a model with what its source holds now, after any change that is under way. Failures are logged."""
        await self._until_settled(name)
        if model := self.models.get(name):
            logger.info("Reloading %r", name)
            try:
                await self.replace(name, model.current.version.source, model.settings)
            except Exception as error:  # whatever is wrong with the new version, the old one must go on
                is_foreseen = isinstance(error, StartupError)
                logger.error(
                    "%r was not reloaded, and the old version goes on. %s", name, error, exc_info=not is_foreseen
                )

    async def scale(self, name: str, workers: int) -> None:
        """Switch a model to a new pool of the same version, as each worker's threads depend on their number."""
        model = self.named(name)
        if model.current.pool.sizing.workers == workers:
            return
        async with self._change(name):
            settings = replace(model.settings, workers=workers)
            retiring = self._switch(model, await self._deployer.start(name, model.current.version, settings))
        await asyncio.wait([retiring], timeout=_SWITCH_SECONDS)

    async def expect_adapters(self, model: ServedModel) -> None:
        """Switch a model to workers that take adapters, unless it has those."""
        if not model.settings.expect_adapters:
            await self._until_settled(model.name)
        if not model.settings.expect_adapters and self.named(model.name) is model:
            logger.warning("%r is loaded again, for its first adapter. --expect-adapters saves that", model.name)
            async with self._change(model.name):
                settings = replace(model.settings, expect_adapters=True)
                self._switch(
                    model, await self._deployer.start(model.name, model.current.version, settings, model.current)
                )

    def with_adapter(self, name: str) -> ServedModel | None:
        """The model that has an adapter of this name."""
        owners = [model for model in self.models.values() if model.adapters.get(name)]
        if len(owners) > 1:
            raise InferenceError(f"Several models have an adapter {name!r}. Put /models/NAME before the route's path.")
        return owners[0] if owners else None

    async def unload(self, name: str) -> None:
        """Remove a model, and wait until its memory is free."""
        self.require_settled(name)
        model = self.named(name)
        async with self._change(name):
            del self.models[name]
            self.own_names = [other for other in self.own_names if other != name]
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.gather(*map(model.drain, model.deployments)), _UNLOAD_SECONDS)
            model.close("The model was unloaded.")
            self.metrics.forget(name)
            retiring = [task for old, task in self._retiring.items() if old.pool.listener is model]
            await asyncio.gather(self._deployer.stop(model.current), *retiring)
        logger.info("Unloaded %r", name)

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start work that no request waits for. Its failure is logged."""

        def finish(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                logger.error("%s", task.exception())

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finish)
        return task

    def refuse_all(self, reason: str) -> None:
        for model in self.models.values():
            model.close(reason)

    async def close(self) -> None:
        """Stop every change that is under way, and every worker."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._deployer.stop_all()

    @asynccontextmanager
    async def _change(self, name: str) -> AsyncIterator[None]:
        """Be the only change to a model, or refuse."""
        self.require_settled(name)
        self._changing[name] = asyncio.Event()
        try:
            yield
        finally:
            self._changing.pop(name).set()

    async def _until_settled(self, name: str) -> None:
        while name in self._changing:
            await self._changing[name].wait()

    def _switch(self, model: ServedModel, deployment: Deployment) -> asyncio.Task[Any]:
        """Make a deployment the current one, and give the task that ends the last when it has finished."""
        old = model.current
        model.switch_to(deployment)
        self._retiring[old] = self.in_background(self._retire(model, old))
        return self._retiring[old]

    async def _retire(self, model: ServedModel, deployment: Deployment) -> None:
        try:
            await model.drain(deployment)
            model.deployments.remove(deployment)
            await self._deployer.stop(deployment)
            if len(model.deployments) == 1 and self.models.get(model.name) is model:
                await model.current.pool.fill()
        finally:
            del self._retiring[deployment]

    def _lose(self, name: str, failure: StartupError) -> None:
        self.in_background(self._remove_if_still_failed(name, failure))

    async def _remove_if_still_failed(self, name: str, failure: StartupError) -> None:
        """Give up on a model whose workers can no longer load it, unless a change that is under way mends that."""
        await self._until_settled(name)
        if name not in self.models or not self.models[name].current.pool.failure:
            return
        if name in self.own_names:
            self.backend.give_up(failure)
        else:  # a 404 makes SageMaker load it again
            logger.error("%r can no longer be loaded, and is removed. %s", name, failure)
            await self.unload(name)


@asynccontextmanager
async def open_registry(settings: Settings, *, keep_stdout_clean: bool = False) -> AsyncIterator[Registry]:
    """Give a registry on the chosen model server. On leaving, no process and no temporary file is left."""
    with closing(Supervisor(output=sys.stderr.fileno() if keep_stdout_clean else None)) as supervisor:
        libraries.move_unwritable_caches(supervisor.scratch)
        backend = MmsBackend(supervisor, settings) if settings.server == "mms" else NativeBackend(supervisor)
        registry = Registry(backend, settings)
        try:
            await backend.start()
            yield registry
        finally:
            backend.is_stopping = True
            await registry.close()
            await backend.stop()


def is_same_version(one: str, other: str) -> bool:
    """Whether two versions are the same. Protocols write one as 1 or as 1.0."""
    return one.removesuffix(".0") == other.removesuffix(".0")


def _log_steps(deployment: Deployment) -> None:
    if not (description := deployment.description):
        return
    for step, function in description.steps.items():
        logger.info(
            "Step %s: %s", step, "the default" if function == "default" else f"{function} in {description.script}"
        )
    if description.task or description.engine:
        logger.info("Task: %s, on %s", description.task or "the script's own", description.engine or "its own pipeline")
    logger.info("Mode: %s", description.mode)
