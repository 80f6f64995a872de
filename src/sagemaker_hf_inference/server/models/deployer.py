"""Fetch a version of a model, start a pool of workers for it, and stop that again."""

import asyncio
import logging
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

from sagemaker_hf_inference.core.hardware import Gpu
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import optimized, snapshot
from sagemaker_hf_inference.models.named_adapters import expecting, fetch_with_adapters
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.server.models.served_model import Deployment, Version
from sagemaker_hf_inference.workers.link import Assignment
from sagemaker_hf_inference.workers.pool import Backend
from sagemaker_hf_inference.workers.sizing import Machine, require_room, roomiest_first, size, workers_that_fit

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Tune = Callable[[Settings, LocalModel], Settings]  # for settings that depend on what has been fetched


class Deployer:
    """Starts and stops deployments, and removes a version's temporary files with the last one that uses them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._live: set[Deployment] = set()

    async def deploy(
        self, name: str, source: str, settings: Settings, replaces: Deployment | None = None, tune: Tune | None = None
    ) -> Deployment:
        """Fetch a model and start it. Raises StartupError if not all its workers can answer."""
        scratch, watch = self._backend.supervisor.new_folder(), self._backend.supervisor.watching

        def prepare() -> Version:
            files = fetch_with_adapters(source, settings, scratch)
            stamps = snapshot.code_stamps(files)
            return Version(
                source, with_packages(snapshot.with_sources(files), settings, scratch, watch), scratch, stamps
            )

        try:
            version = await in_thread(prepare)
            return await self.start(name, version, tune(settings, version.files) if tune else settings, replaces)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise

    async def start(
        self, name: str, version: Version, settings: Settings, replaces: Deployment | None = None
    ) -> Deployment:
        """Start a pool for a fetched version: all of it, or what fits beside the one that it `replaces`."""
        files, settings = version.files, expecting(settings, version.files)
        await in_thread(partial(_import_tasks_for, files, settings))
        machine = await in_thread(partial(Machine.this_one, settings))
        if self._live:
            machine = replace(machine, gpus=self._roomiest_first(machine.gpus))
        sizing = size(files, settings, machine)
        if self._live:
            require_room(sizing.placement, machine.gpus)
        replaced = (replaces.version.files, replaces.pool.sizing) if replaces else None
        at_first = workers_that_fit(files, sizing, replaced) if self._live else sizing.workers
        logger.info("Loading %s: workers %d, threads in each %d", files.folder, sizing.workers, sizing.threads)
        if gpus := sizing.placement.gpus:
            logger.info("The workers' GPUs: %s", "; ".join(map(", ".join, gpus)))
        if at_first < sizing.workers:
            logger.warning("There is memory for %d of them; the rest start once the old ones have ended", at_first)
        pool = self._backend.pool(Assignment(name, files, settings, str(version.scratch), sizing.threads), sizing)
        self._live.add(deployment := Deployment(version, pool))
        try:
            await pool.start(at_first)
        except BaseException:
            await self.stop(deployment)
            raise
        return deployment

    async def stop(self, deployment: Deployment) -> None:
        """End the workers, and wait until their memory is free."""
        await deployment.pool.stop()
        self._live.discard(deployment)
        if all(other.version is not deployment.version for other in self._live):
            await asyncio.to_thread(shutil.rmtree, deployment.version.scratch, ignore_errors=True)

    async def stop_all(self) -> None:
        await asyncio.gather(*(deployment.pool.stop() for deployment in self._live))

    def _roomiest_first(self, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
        pools = [deployment.pool for deployment in self._live]
        loaded = [pool.sizing.placement for pool in pools if not pool.is_starting]
        return roomiest_first(gpus, loaded, [pool.sizing.placement for pool in pools if pool.is_starting])


def _import_tasks_for(model: LocalModel, settings: Settings) -> None:
    """Import what sizing a model needs, which would otherwise hold up /ping."""
    if not optimized.may_run_alone(model, settings):
        from sagemaker_hf_inference.tasks.spec import all_specs

        all_specs()


async def in_thread(work: Callable[[], Result]) -> Result:
    """Run blocking work in a thread that does not hold up an exit, as a long download in an executor would."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
