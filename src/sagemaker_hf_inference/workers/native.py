"""Start and replace worker processes of our own."""

import asyncio
import os
import sys
import time

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.pool import Backend, Pool
from sagemaker_hf_inference.workers.sizing import Sizing
from sagemaker_hf_inference.workers.supervisor import Supervisor
from sagemaker_hf_inference.workers.worker import Worker

_BACK_OFF_SECONDS = (0, 0.25, 0.5, 1, 2, 4, 8)


class NativePool(Pool):
    def __init__(self, assignment: link.Assignment, sizing: Sizing, supervisor: Supervisor) -> None:
        super().__init__(assignment, sizing, supervisor)
        self._keepers: list[asyncio.Task[None]] = []
        self._last_answer = 0.0

    async def _launch(self, workers: int) -> None:
        while len(self._keepers) < workers:
            self._keepers.append(asyncio.create_task(self._keep_one_running()))

    async def _keep_one_running(self) -> None:
        command = [sys.executable, "-m", f"{__package__}.process", "serve", str(self._folder)]
        failed_starts = 0
        while not self.failure:
            started = time.monotonic()
            try:
                process = await self._supervisor.spawn(command, os.environ)
            except OSError as error:
                self.give_up(StartupError(f"A worker's process cannot be started: {error}", 507))
                return
            try:
                status = await process.wait()
            finally:
                await self._supervisor.end(process)
            failed_starts = 0 if self._last_answer > started else failed_starts + 1
            await asyncio.sleep(_BACK_OFF_SECONDS[min(failed_starts, len(_BACK_OFF_SECONDS) - 1)])
            if not self._has_started:  # one that got as far as its greeting has given a better reason by now
                self.give_up(StartupError(f"A worker exited with status {status} at start-up; see above for why.", 500))

    async def _end_processes(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def _receive(self, worker: Worker, message: link.Message) -> None:
        if isinstance(message, link.Events):
            self._last_answer = time.monotonic()
        super()._receive(worker, message)


class NativeBackend(Backend):
    def pool(self, assignment: link.Assignment, sizing: Sizing) -> Pool:
        return NativePool(assignment, sizing, self.supervisor)
