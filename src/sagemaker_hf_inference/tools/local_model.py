"""A model in a worker, without HTTP, for commands that ask it directly."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.startup import open_registry


@asynccontextmanager
async def local_model(source: str, settings: Settings) -> AsyncIterator[ServedModel]:
    """Load a model in one worker. What that prints goes to standard error, leaving standard output to the command."""
    settings = replace(settings, server="native", workers=1)
    async with open_registry(settings, keep_stdout_clean=True) as registry:
        yield await registry.load(settings.name, source, settings)
