"""The incumbent's `transformers_utils`, on our loaders."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core import parsers
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.handler import acceleration
from sagemaker_hf_inference.models.task_inference import infer_task
from sagemaker_hf_inference.tasks.pipelines import load_pipeline

strtobool = parsers.switch


def get_pipeline(task: str, device: int, model_dir: str | Path, **keywords: Any) -> Any:
    settings = Settings.read(os.environ)
    on_tensorflow = select.wants_tensorflow(acceleration.options().choice)
    return load_pipeline(task, Path(model_dir), settings, on_tensorflow=on_tensorflow, device=device, **keywords)


def infer_task_from_model_architecture(model_config_path: str | Path, architecture_index: int = 0) -> str:
    return infer_task(Path(model_config_path).parent, by_architecture_alone=True, architecture_index=architecture_index)


def infer_task_from_hub(model_id: str, revision: str | None = None, use_auth_token: str | None = None) -> str:
    from huggingface_hub import model_info

    if task := model_info(model_id, revision=revision, token=use_auth_token).pipeline_tag:
        return task
    raise ValueError(f"The model card of {model_id} names no task. Set HF_TASK.")


def is_aws_neuron_available() -> bool:
    return find_spec("torch_neuron") is not None


def _load_model_from_hub(
    model_id: str, model_dir: str | Path, revision: str | None = None, use_auth_token: str | None = None
) -> str:
    """Gives the model's folder in the Hub cache; `model_dir` is often read-only, and is not used."""
    from sagemaker_hf_inference.models import hub

    settings = Settings(revision=revision, hub_token=use_auth_token)
    return str(hub.download(model_id, settings, for_script=True))


def _get_framework() -> str:
    return "pytorch" if find_spec("torch") else "tensorflow"


def _is_gpu_available() -> bool:
    if _get_framework() == "pytorch":
        import torch

        return torch.cuda.is_available()
    import tensorflow

    return bool(tensorflow.config.list_physical_devices("GPU"))
