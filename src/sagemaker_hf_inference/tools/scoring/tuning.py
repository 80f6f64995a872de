"""A server's defaults keep each caller's wait short. For a data set only the rate counts."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import FIELDS, Settings
from sagemaker_hf_inference.models.optimized import with_stored_task
from sagemaker_hf_inference.models.source import LocalModel, fetch

if TYPE_CHECKING:
    from sagemaker_hf_inference.tasks.spec import TaskSpec

_BATCH_SIZE = 256  # among so many texts, sorting finds full passes with little padding
_QUEUE_SIZE = 2**16


def built_in_task(model: LocalModel, settings: Settings) -> "TaskSpec | None":
    """The model's task, unless a script may change what it does. This loads nothing."""
    from sagemaker_hf_inference.tasks.catalogue import infer_task
    from sagemaker_hf_inference.tasks.spec import spec_named

    with suppress(StartupError):  # as for an adapter, or what loading will refuse with the same message
        folder = Path(model.folder)
        return None if model.script else spec_named(with_stored_task(settings, folder).task or infer_task(folder))
    return None


def with_large_batches(settings: Settings, model: LocalModel, variables: Mapping[str, str] = os.environ) -> Settings:
    """Only for a built-in task on texts. Pictures take too much memory, and a script may count on its batch's size."""
    is_chosen = settings.batch_size != Settings.batch_size or any(
        map(variables.get, FIELDS["batch_size"].metadata["variables"])
    )
    if is_chosen or not (task := built_in_task(model, settings)) or not task.is_compiled or task.task_class.takes_files:
        return settings
    return replace(settings, batch_size=_BATCH_SIZE, queue_size=_QUEUE_SIZE)


def tuned(source: str, settings: Settings) -> Settings:
    """`with_large_batches` for a model that is yet to be fetched. An archive is not unpacked twice for that."""
    is_archive = source.startswith("s3://") or Path(source).expanduser().is_file()
    return settings if is_archive else with_large_batches(settings, fetch(source, settings, Path()))
