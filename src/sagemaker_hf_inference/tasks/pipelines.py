"""Load a task's pipeline from a folder."""

import difflib
import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.files import read_json, read_settings, torch_weights
from sagemaker_hf_inference.tasks import weights
from sagemaker_hf_inference.tasks.spec import all_specs

logger = logging.getLogger(__name__)

_PREPROCESSORS = ("tokenizer", "image_processor", "processor")
_PREPROCESSOR_CONFIGS = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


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
            own = [name for name, spec in all_specs().items() if spec.load]
            raise _unknown_task(task, {*pipelines.get_supported_tasks(), *own}) from None
    if (folder / "custom_generate/generate.py").is_file() and not settings.trust_remote_code:
        raise trust_refusal(folder)  # transformers would use its own `generate`, and say nothing
    model = keywords.pop("model", str(folder))
    architecture = (config.get("architectures") or [""])[0]
    if isinstance(model, str) and architecture.endswith("T5EncoderModel"):  # AutoModel would add an untrained decoder
        model = getattr(transformers, architecture).from_pretrained(folder)
        keywords["tokenizer"] = str(folder)
    if task == "automatic-speech-recognition" and (decoder := _ngram_decoder(folder, settings)):
        keywords["decoder"] = decoder
    if not is_transformers_before(4, 21):
        keywords["trust_remote_code"] = settings.trust_remote_code
    with needing_trust(folder, settings):
        pipeline = pipelines.pipeline(task, model, **keywords)
    require_own_code(pipeline.model, folder, settings)
    if settings.expect_adapters:
        weights.leave_head_to_adapters(pipeline.model)
    weights.require_trained(pipeline, settings)
    return pipeline


def _ngram_decoder(folder: Path, settings: Settings) -> Any:
    """The n-gram language model beside a CTC speech model, if any. A pipeline would often transcribe without it."""
    if not ((folder / "language_model").is_dir() and (folder / "alphabet.json").is_file()):
        return None
    if find_spec("pyctcdecode") and find_spec("kenlm"):
        from pyctcdecode import BeamSearchDecoderCTC

        return BeamSearchDecoderCTC.load_from_dir(str(folder))
    fault = (
        f"{folder} has a language model, which changes its transcripts. That needs pyctcdecode and kenlm: "
        "install them, or list them in code/requirements.txt; kenlm takes a C++ compiler."
    )
    if not settings.allow_missing_weights:
        raise StartupError(f"{fault} To transcribe without it, set SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS=true.")
    logger.warning(fault)
    return None


def preprocessors_for(task: str, folder: Path, settings: Settings) -> dict[str, Any]:
    """Where a task's pipeline finds its tokenizer and the like, which it does not look for beside a loaded model."""
    from transformers import pipelines

    try:
        pipeline_class = pipelines.check_task(task)[1]["impl"]
    except KeyError:  # which `load_pipeline` explains
        return {}
    if isinstance(pipeline_class, str):
        pipeline_class = pkgutil.resolve_name(pipeline_class)
    wanted = [part for part in _PREPROCESSORS if getattr(pipeline_class, f"_load_{part}", False) is not False]
    parts: dict[str, Any] = dict.fromkeys(wanted, str(folder))
    if getattr(pipeline_class, "_load_feature_extractor", False):  # which it cannot load by name without the model's
        parts["feature_extractor"] = load_part("AutoFeatureExtractor", folder, settings)
    return parts


def _unknown_task(task: str, known: set[str]) -> StartupError:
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


def require_own_code(model: Any, folder: Path, settings: Settings) -> None:
    """Refuse a stock class that stands in for a model's own. Without trust, transformers takes one and says nothing."""
    if settings.trust_remote_code:
        return
    files = [name for name in _PREPROCESSOR_CONFIGS if read_settings(folder / name).get("auto_map")]
    if not hasattr(model, "stored_engine") and _stands_in(model, read_settings(folder / "config.json")):
        files.insert(0, "config.json")
    if files:
        raise StartupError(
            f"{trust_refusal(folder)} If that code is the same as transformers' own, "
            f'serve a copy of the folder without "auto_map" in {" and ".join(files)} instead.'
        )


def _stands_in(model: Any, config: dict[str, Any]) -> bool:
    """Whether `auto_map` has the class that the weights were saved from, or one that trust would have loaded."""
    from transformers.models.auto import modeling_auto

    for auto_class, path in (config.get("auto_map") or {}).items():
        if (mapping := getattr(getattr(modeling_auto, auto_class, None), "_model_mapping", None)) is not None:
            stock = mapping.get(type(model.config), ())
            if isinstance(model, stock) or str(path).rpartition(".")[2] in (config.get("architectures") or ()):
                return True
    return False
