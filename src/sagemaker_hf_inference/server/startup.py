"""Start a model server with an empty registry, and clean up after both."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from sagemaker_hf_inference.core import libraries
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.workers.mms.pool import MmsBackend
from sagemaker_hf_inference.workers.native import NativeBackend
from sagemaker_hf_inference.workers.supervisor import Supervisor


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
