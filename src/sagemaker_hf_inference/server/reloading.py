"""Reload models when asked by SIGHUP, or with `--reload` when their code changes."""

import asyncio
import logging
from functools import partial
from weakref import WeakKeyDictionary

from sagemaker_hf_inference.models import snapshot
from sagemaker_hf_inference.server.models.deployment import Version, in_thread
from sagemaker_hf_inference.server.models.registry import Registry

logger = logging.getLogger(__name__)

# Polled, since a file's events do not reach a container from its host's disk, nor from a network's.
_POLL_SECONDS = 0.4


async def reload_when_asked(registry: Registry, is_asked: asyncio.Event) -> None:
    """Reload each model in turn whenever `is_asked` is set. Signals during a reload lead to one more."""
    while True:
        await is_asked.wait()
        is_asked.clear()
        for name in list(registry.models):
            await registry.reload(name)


async def reload_on_change(registry: Registry) -> None:
    """Reload a model once its code has changed and then rested for a moment, as saving takes several writes."""
    last_seen: WeakKeyDictionary[Version, snapshot.Stamps] = WeakKeyDictionary()
    last_tried: WeakKeyDictionary[Version, snapshot.Stamps] = WeakKeyDictionary()  # a failed reload is not repeated
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        for name, model in list(registry.models.items()):
            version = model.current.version
            now = await in_thread(partial(snapshot.code_stamps, version.files))
            before = last_tried.get(version, version.code_stamps)
            if now != before and now == last_seen.get(version):
                logger.info("%s has changed", min(path for path, _ in now.items() ^ before.items()))
                last_tried[version] = now
                await registry.reload(name)
            last_seen[version] = now
