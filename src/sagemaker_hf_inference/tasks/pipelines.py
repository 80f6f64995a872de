"""Load a task's pipeline from a folder."""

import difflib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.libraries import is_transformers_before
from sagemaker_hf_inference.models.files import read_json, torch_weights
from sagemaker_hf_inference.models.task_inference import TASKS_BEYOND_TRANSFORMERS
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tasks import ngrams, weights

logger = logging.getLogger(__name__)


def load_pipeline(task: str, folder: Path, settings: Settings, *, on_tensorflow: bool = False, **keywords: Any) -> Any:
    if not find_spec("torch") and not find_spec("tensorflow"):
        raise MissingExtraError("Loading a model without a load_fn", "torch")
    import transformers
    from transformers import pipelines

    only_tensorflow = any(folder.glob("tf_model*")) and not torch_weights(folder)
    if "model" not in keywords and (only_tensorflow or on_tensorflow):
        if not (find_spec("tensorflow") and is_transformers_before(5)):
            raise MissingExtraError("Running on TensorFlow, which transformers 5 no longer does,", "tensorflow")
        only_pickles = not any(folder.glob("tf_model*")) and not any(folder.glob("*.safetensors"))
        keywords |= {"framework": "tf", "dtype": None, "model_kwargs": {"from_pt": True} if only_pickles else {}}
    config = read_json(folder / "config.json") or {}

    try:
        pipelines.check_task(task)
    except KeyError:
        if task not in config.get("custom_pipelines", ()):
            raise _unknown_task(task, [*pipelines.get_supported_tasks(), *TASKS_BEYOND_TRANSFORMERS]) from None
    if (folder / "custom_generate/generate.py").is_file() and not settings.trust_remote_code:
        raise trust_refusal(folder)  # transformers would use its own `generate`, and say nothing
    model = keywords.pop("model", str(folder))
    architecture = (config.get("architectures") or [""])[0]
    if isinstance(model, str) and architecture.endswith("T5EncoderModel"):  # AutoModel would add an untrained decoder
        model = getattr(transformers, architecture).from_pretrained(folder)
        keywords["tokenizer"] = str(folder)
    if task == "automatic-speech-recognition" and (decoder := ngrams.decoder_in(folder, settings)):
        keywords["decoder"] = decoder
    if not is_transformers_before(4, 21):
        keywords["trust_remote_code"] = settings.trust_remote_code
    with needing_trust(folder, settings):
        pipeline = pipelines.pipeline(task, model, **keywords)
    _require_own_code(pipeline.model, config, folder, settings)
    weights.require_trained(pipeline, settings)
    return pipeline


def _unknown_task(task: str, known: list[str]) -> StartupError:
    guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(task, known, 1, 0.8))
    return StartupError(
        f"There is no task {task!r}.{guess} Set --task or HF_TASK to one of: {', '.join(sorted(known))}."
    )


def load_part(auto_class: str, folder: Path, settings: Settings) -> Any:
    """Load a part of the model. Unless it is told whether to run the model's code, transformers asks on stdin."""
    import transformers

    with needing_trust(folder, settings):
        return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=settings.trust_remote_code)


@contextmanager
def needing_trust(folder: Path, settings: Settings) -> Iterator[None]:
    """Put a library's refusal to run a model's code in our own terms."""
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise trust_refusal(folder) from None
        raise


def trust_refusal(folder: Path) -> StartupError:
    return StartupError(
        f"The model in {folder} needs its own Python code to load. "
        "Read that code, then set HF_TRUST_REMOTE_CODE=true to let it run."
    )


def _require_own_code(model: Any, config: dict[str, Any], folder: Path, settings: Settings) -> None:
    """Refuse or warn if a model's own class went unused. Without trust, transformers silently takes a stock one."""
    import transformers

    own = {
        str(path).rpartition(".")[2]
        for name, path in config.get("auto_map", {}).items()
        if name.startswith("AutoModel")
    }
    if not own or settings.trust_remote_code or hasattr(model, "stored_engine"):
        return
    saved_as = (config.get("architectures") or [""])[0]
    if saved_as in own and not hasattr(transformers, saved_as):
        raise trust_refusal(folder)
    logger.warning(
        "The model comes with code of its own, and runs as transformers' %s, whose answers may differ. "
        "HF_TRUST_REMOTE_CODE=true runs its own",
        type(model).__name__,
    )
