"""The models that a server holds, and their way from a source to ready workers."""

import asyncio
import logging
import sys
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing
from typing import TypeVar

from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.models.source import fetch
from sagemaker_hf_inference.server.served_model import ServedModel
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.workers.link import Assignment
from sagemaker_hf_inference.workers.mms.pool import MmsBackend
from sagemaker_hf_inference.workers.native.pool import NativeBackend
from sagemaker_hf_inference.workers.pool import Backend
from sagemaker_hf_inference.workers.sizing import Machine, size
from sagemaker_hf_inference.workers.supervisor import Supervisor

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Registry:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self.settings = backend, settings
        self.models: dict[str, ServedModel] = {}

    @property
    def is_healthy(self) -> bool:
        model = self.models.get(self.settings.name)
        return model is not None and model.is_healthy

    def main_model(self) -> ServedModel:
        if self.settings.name not in self.models:
            raise InferenceError("The model is still loading. Try again when /ping is 200.", 503)
        return self.models[self.settings.name]

    async def load(self, name: str, source: str, settings: Settings) -> ServedModel:
        """Returns when all the model's workers can answer; raises StartupError if they cannot."""
        scratch, watch = self.backend.supervisor.scratch, self.backend.supervisor.watching
        local = await _in_thread(lambda: with_packages(fetch(source, settings, scratch), settings, scratch, watch))
        sizing = size(local, settings, Machine.this_one())
        logger.info("Loading %s: workers %d, threads in each %d", local.folder, sizing.workers, sizing.threads)
        pool = self.backend.pool(Assignment(name, local, settings, str(scratch), sizing.threads), sizing)
        model = self.models[name] = ServedModel(name, source, pool)
        await pool.start()
        assert pool.description
        for step, function in pool.description.steps.items():
            logger.info(
                "Step %s: %s", step, "the default" if function == "default" else f"{function} in {local.script}"
            )
        if pool.description.task:
            logger.info("Task: %s, on %s", pool.description.task, pool.description.engine or "its own pipeline")
        return model

    def refuse_all(self, reason: str) -> None:
        for model in self.models.values():
            model.close(reason)


@asynccontextmanager
async def open_registry(settings: Settings, *, keep_stdout_clean: bool = False) -> AsyncIterator[Registry]:
    """On leaving, no process and no temporary file is left."""
    with closing(Supervisor(output=sys.stderr.fileno() if keep_stdout_clean else None)) as supervisor:
        backend = MmsBackend(supervisor, settings) if settings.server == "mms" else NativeBackend(supervisor)
        registry = Registry(backend, settings)
        try:
            await backend.start()
            yield registry
        finally:
            backend.is_stopping = True
            await asyncio.gather(*(model.pool.stop() for model in registry.models.values()))
            await backend.stop()


async def _in_thread(work: Callable[[], Result]) -> Result:
    """Unlike an executor's threads, this one does not hold up an exit, as a long download would."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
