"""A server's defaults keep each caller's wait short. For a data set only the rate counts."""

import os
from collections.abc import Mapping
from dataclasses import replace

from sagemaker_hf_inference.core.settings import FIELDS, Settings
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.workers.sizing import task_of

_BATCH_SIZE = 256  # among so many texts, sorting finds full passes with little padding
_QUEUE_SIZE = 2**16


def with_large_batches(settings: Settings, model: LocalModel, variables: Mapping[str, str] = os.environ) -> Settings:
    """Only for a built-in task on texts. Pictures take too much memory, and a script may count on its batch's size."""
    is_chosen = settings.batch_size != Settings.batch_size or any(
        map(variables.get, FIELDS["batch_size"].metadata["variables"])
    )
    task = None if is_chosen or model.script else task_of(model, settings)
    if not task or not task.is_compiled or task.task_class.takes_files:
        return settings
    return replace(settings, batch_size=_BATCH_SIZE, queue_size=_QUEUE_SIZE)
