"""A model server: Multi Model Server, or our own."""

import asyncio
from abc import ABC, abstractmethod

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.pool import Pool
from sagemaker_hf_inference.workers.sizing import Sizing
from sagemaker_hf_inference.workers.supervisor import Supervisor


class Backend(ABC):
    """A model server: what runs the pools."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.failure: asyncio.Future[StartupError] = asyncio.get_running_loop().create_future()
        self.is_stopping = False

    def give_up(self, failure: StartupError) -> None:
        """Nothing can be served any more, so the server should exit."""
        if not self.failure.done():
            self.failure.set_result(failure)

    @abstractmethod
    async def start(self) -> None:
        """Begin to start; pools wait for the rest."""

    @abstractmethod
    async def until_started(self) -> None: ...

    @abstractmethod
    def pool(self, assignment: link.Assignment, sizing: Sizing) -> Pool: ...

    @abstractmethod
    async def stop(self) -> None: ...
