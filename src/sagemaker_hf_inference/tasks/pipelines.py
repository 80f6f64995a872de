"""Load a task's pipeline from a folder."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.models.task_inference import TASKS_BEYOND_TRANSFORMERS, read_json
from sagemaker_hf_inference.settings import Settings


def has_torch_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def load_pipeline(task: str, folder: Path, settings: Settings, *, on_tensorflow: bool = False, **keywords: Any) -> Any:
    if not find_spec("torch") and not find_spec("tensorflow"):
        raise MissingExtraError("Loading a model without a load_fn", "torch")
    import transformers
    from transformers import pipelines

    only_tensorflow = any(folder.glob("tf_model*")) and not has_torch_weights(folder)
    if "model" not in keywords and (only_tensorflow or on_tensorflow):
        if not (find_spec("tensorflow") and transformers.__version__.startswith("4.")):
            raise MissingExtraError("Running on TensorFlow, which transformers 5 no longer does,", "tensorflow")
        only_pickles = not any(folder.glob("tf_model*")) and not any(folder.glob("*.safetensors"))
        keywords |= {"framework": "tf", "dtype": None, "model_kwargs": {"from_pt": True} if only_pickles else {}}
    config = read_json(folder / "config.json") or {}

    try:
        pipelines.check_task(task)
    except KeyError:
        if task not in config.get("custom_pipelines", ()):
            known = ", ".join(sorted([*pipelines.get_supported_tasks(), *TASKS_BEYOND_TRANSFORMERS]))
            raise StartupError(f"There is no task {task!r}. Set --task or HF_TASK to one of: {known}.") from None
    model = keywords.pop("model", str(folder))
    architecture = (config.get("architectures") or [""])[0]
    if isinstance(model, str) and architecture.endswith("T5EncoderModel"):  # AutoModel would add an untrained decoder
        model, keywords["tokenizer"] = getattr(transformers, architecture).from_pretrained(folder), str(folder)
    try:
        return pipelines.pipeline(task, model, trust_remote_code=settings.trust_remote_code, **keywords)
    except ValueError as error:
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise StartupError(
                f"The model in {folder} needs its own Python code to load. "
                "Read that code, then set HF_TRUST_REMOTE_CODE=true to let it run."
            ) from None
        raise
