"""Load a model for a command, which itself imports no framework: in a worker, or in a process for one trial."""

import asyncio
import os
import pickle
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import uvloop

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.models.deployer import Tune
from sagemaker_hf_inference.server.models.registry import open_registry
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.workers import link, process
from sagemaker_hf_inference.workers.supervisor import Supervisor


@asynccontextmanager
async def local_model(
    source: str, settings: Settings, workers: int | None = 1, tune: Tune | None = None
) -> AsyncIterator[ServedModel]:
    """Load a model in its workers. What those print goes to standard error, leaving standard output to the command."""
    settings = replace(settings, server="native", workers=workers)
    async with open_registry(settings, keep_stdout_clean=True) as registry:
        yield await registry.load(settings.name, source, settings, tune)


def run_in_process(
    function: str, assignment: link.Assignment, *arguments: Any, supervisor: Supervisor, seconds: float
) -> Any:
    """Load a model in a new process, call "module:function" with its `HandlerService`, and give the result.

    The module is imported after the load, so it may import frameworks. The result's module must not.
    """
    file = supervisor.scratch / "trial"
    file.write_bytes(pickle.dumps((assignment, function, arguments)))

    async def run() -> int:
        child = await supervisor.spawn([sys.executable, "-m", process.__name__, "trial", str(file)], os.environ)
        try:
            return await asyncio.wait_for(child.wait(), seconds)
        except asyncio.TimeoutError:
            raise StartupError(f"The trial took more than {seconds:g} s. Raise SAGEMAKER_HF_LOAD_TIMEOUT.") from None
        finally:
            await supervisor.end(child)

    if status := uvloop.run(run()):
        raise StartupError(f"The trial ended with status {status}; see above for why.")
    if isinstance(outcome := pickle.loads(file.read_bytes()), StartupError):
        raise outcome
    return outcome
