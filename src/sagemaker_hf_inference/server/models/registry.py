"""The models that a server holds, and their way from a source to ready workers and back."""

import asyncio
import logging
import shutil
from collections.abc import Coroutine
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.errors import InferenceError, StartupError
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.models.source import LocalModel, fetch
from sagemaker_hf_inference.server.http.uploads import Uploads
from sagemaker_hf_inference.server.metrics import Metrics
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.offload import in_thread
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.workers.backend import Backend
from sagemaker_hf_inference.workers.link import Assignment
from sagemaker_hf_inference.workers.pool import Pool
from sagemaker_hf_inference.workers.sizing import Machine, require_room, size

logger = logging.getLogger(__name__)


_UNLOAD_SECONDS = 20  # for requests that a model has accepted


class Registry:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self.settings = backend, settings
        self.metrics = Metrics()
        self.models: dict[str, ServedModel] = {}
        self.main_name: str | None = None  # of the model that the server was started for
        self.has_started = False
        self.uploads = Uploads(settings)
        self.pools: set[Pool] = set()
        self.background_tasks: set[asyncio.Task[Any]] = set()
        self._changing: set[str] = set()
        self._scratches: dict[str, Path] = {}

    @property
    def is_healthy(self) -> bool:
        """Of several models, one that is in trouble must not get the whole instance replaced."""
        return self.has_started and (self.main_name is None or self.models[self.main_name].is_healthy)

    def main_model(self) -> ServedModel:
        if self.has_started and self.main_name is None:
            route = "/models/NAME/invoke" if self.settings.multi_model else "/predictions/NAME"
            raise InferenceError(f"This server has no model of its own. Name a loaded one: POST {route}.", 404)
        return self.named(self.main_name or "")

    def named(self, name: str) -> ServedModel:
        if name in self.models:
            return self.models[name]
        if not self.has_started or name in self._changing:
            raise InferenceError("The model is still loading. Try again shortly.", 503)
        known = ", ".join(list(self.models)[:5]) or "none"
        raise InferenceError(f"There is no model {name[:100]!r}. Loaded: {known}.", 404)

    def require_free(self, name: str) -> None:
        if name in self.models or name in self._changing:
            raise InferenceError(f"A model named {name[:100]!r} is there already. Unload it first.", 409)

    async def load(self, name: str, source: str, settings: Settings) -> ServedModel:
        """Returns when all the model's workers can answer; raises StartupError if they cannot."""
        self.require_free(name)
        self._changing.add(name)
        scratch = self._scratches[name] = self.backend.supervisor.new_folder()
        try:
            watch = self.backend.supervisor.watching
            local = await in_thread(lambda: with_packages(fetch(source, settings, scratch), settings, scratch, watch))
            model = await self._start(name, source, local, settings)
        except BaseException:
            shutil.rmtree(self._scratches.pop(name), ignore_errors=True)
            raise
        finally:
            self._changing.remove(name)
        _log_steps(model)
        return model

    async def scale(self, name: str, workers: int) -> None:
        """A new pool takes over once it is ready, so answers go on, and a failure changes nothing."""
        if self.named(name).pool.sizing.workers == workers:
            return
        old = self._to_change(name)
        try:
            settings = replace(old.settings, workers=workers)
            old.successor = await self._start(name, old.source, old.pool.assignment.model, settings)
            await self._retire(old)
        finally:
            self._changing.remove(name)

    async def unload(self, name: str) -> None:
        """Returns when the model's memory is free."""
        model = self._to_change(name)
        del self.models[name]
        self.main_name = None if name == self.main_name else self.main_name
        try:
            await self._retire(model)
        finally:
            self.metrics.forget(name)
            shutil.rmtree(self._scratches.pop(name), ignore_errors=True)
            self._changing.remove(name)
        logger.info("Unloaded %r", name)

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        def finish(task: asyncio.Task[Any]) -> None:
            self.background_tasks.discard(task)
            if not task.cancelled() and task.exception():
                logger.error("%s", task.exception())

        task = asyncio.create_task(work)
        self.background_tasks.add(task)
        task.add_done_callback(finish)

    def refuse_all(self, reason: str) -> None:
        for model in self.models.values():
            model.close(reason)

    def _to_change(self, name: str) -> ServedModel:
        if name in self._changing:
            raise InferenceError(f"{name[:100]!r} is being loaded, scaled or unloaded. Try again shortly.", 409)
        model = self.named(name)
        self._changing.add(name)
        return model

    async def _start(self, name: str, source: str, local: LocalModel, settings: Settings) -> ServedModel:
        sizing = size(local, settings, await in_thread(Machine.this_one))
        if self.models:
            require_room(local, sizing)
        logger.info("Loading %s: workers %d, threads in each %d", local.folder, sizing.workers, sizing.threads)
        pool = self.backend.pool(Assignment(name, local, settings, str(self._scratches[name]), sizing.threads), sizing)
        self.pools.add(pool)
        try:
            await pool.start()
        except BaseException:
            await self._stop(pool)
            raise
        pool.on_failure = partial(self._lose, name)
        self.models[name] = ServedModel(name, source, pool, self.metrics)
        return self.models[name]

    async def _retire(self, model: ServedModel) -> None:
        model.pool.on_failure = lambda failure: None
        await model.drain(_UNLOAD_SECONDS)
        model.close("The model was unloaded.")
        await self._stop(model.pool)

    async def _stop(self, pool: Pool) -> None:
        await pool.stop()
        self.pools.discard(pool)

    def _lose(self, name: str, failure: StartupError) -> None:
        if name == self.main_name:
            self.backend.give_up(failure)
        else:  # a 404 makes SageMaker load it again
            logger.error("%r can no longer be loaded, and is removed. %s", name, failure)
            self.in_background(self.unload(name))


def _log_steps(model: ServedModel) -> None:
    if not (description := model.pool.description):
        return
    for step, function in description.steps.items():
        logger.info(
            "Step %s: %s", step, "the default" if function == "default" else f"{function} in {description.script}"
        )
    if description.task or description.engine:
        logger.info("Task: %s, on %s", description.task or "the script's own", description.engine or "its own pipeline")
