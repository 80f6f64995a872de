"""Load a task's pipeline from a folder."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.settings import Settings


def load_pipeline(task: str, folder: Path, settings: Settings, **keywords: Any) -> Any:
    if not find_spec("torch") and not find_spec("tensorflow"):
        raise MissingExtraError("Loading a model without a load_fn", "torch")
    from transformers import pipelines

    try:
        pipelines.check_task(task)
    except KeyError:
        if f'"{task}"' not in (folder / "config.json").read_text():  # a model may bring a pipeline of its own
            known = ", ".join(pipelines.get_supported_tasks())
            raise StartupError(f"There is no task {task!r}. Set --task or HF_TASK to one of: {known}.") from None
    try:
        return pipelines.pipeline(task, str(folder), trust_remote_code=settings.trust_remote_code, **keywords)
    except ValueError as error:
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise StartupError(
                f"The model in {folder} needs its own Python code to load. "
                "Read that code, then set HF_TRUST_REMOTE_CODE=true to let it run."
            ) from None
        raise
