"""The files of a LoRA adapter that shares its base with others, and what can be said of them without that base.

Such an adapter is data: two JSON files and one of safetensors. A setting that we do not compute is refused by its name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import MIB, Settings
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.models.adapter import CONFIG
from sagemaker_hf_inference.models.files import read_settings
from sagemaker_hf_inference.models.sentence_layout import Layout

WEIGHTS, LABELS = "adapter_model.safetensors", "config.json"
FILES = (CONFIG, WEIGHTS, LABELS)  # all that a worker reads
ON_ITS_OWN = "Serve its folder as a model of its own"

_MAX_JSON_BYTES = 8 * MIB
# These are for training, or show in the weights themselves.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_type", "peft_version", "revision", "inference_mode", "lora_dropout", "fan_in_fan_out"),
    *("bias", "layers_pattern", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size"),
}
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")  # the others change the base's weights too
_KINDS = {"use_dora": "DoRA", "alora_invocation_tokens": "aLoRA"}

_Rank = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
_Name = Annotated[str, msgspec.Meta(max_length=10_000)]


class LoraConfig(msgspec.Struct):
    """The settings of peft's that we follow."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[_Name, _Rank] = {}
    alpha_pattern: dict[_Name, float] = {}
    target_modules: _Name | list[str] = []
    exclude_modules: _Name | list[str] = []
    layers_to_transform: int | list[int] = []
    modules_to_save: list[str] = []
    task_type: str = ""
    base_model_name_or_path: _Name = ""


class Labels(msgspec.Struct):
    """From the trained model's config.json, if that lies beside the adapter. peft does not save it."""

    id2label: dict[int, str | int] = {}
    problem_type: str | None = None


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Say which adapter a fault is in."""
    try:
        yield
    except (StartupError, InferenceError, OSError, RecursionError) as error:
        reason = f"{str(error).rstrip('.')}." if str(error) else "a file of it cannot be read."
        raise StartupError(f"The adapter {name!r} is refused: {reason}", getattr(error, "status", 400)) from None


def read_config(folder: Path, settings: Settings) -> LoraConfig:
    """Raises StartupError unless the folder has a plain LoRA, within the limits."""
    if not (folder / CONFIG).is_file():
        raise StartupError(f"it has no {CONFIG}. Give the folder that peft's save_pretrained has written")
    given = _read_json(folder / CONFIG)
    if (kind := given.get("peft_type")) != "LORA":
        raise StartupError(f"it is of the kind {str(kind)[:50]}, and only LoRA can share a base. {ON_ITS_OWN}")
    others = [name for name in given if given[name] and name not in (*_WITHOUT_EFFECT, *LoraConfig.__struct_fields__)]
    if given.get("init_lora_weights", True) not in _PLAIN_STARTS:
        others.append(f"init_lora_weights={given['init_lora_weights']}")
    for name in others:
        what = f"{_KINDS[name]} ({name})" if name in _KINDS else name[:100]
        raise StartupError(f"it uses {what}, with which it cannot share a base. {ON_ITS_OWN}")
    config = convert(given, LoraConfig, noun="setting")
    if (rank := max([config.r, *config.rank_pattern.values()])) > settings.max_adapter_rank:
        raise StartupError(f"its rank is {rank}. Raise SAGEMAKER_HF_MAX_ADAPTER_RANK from {settings.max_adapter_rank}")
    if not (folder / WEIGHTS).is_file():
        raise StartupError(f"it has no {WEIGHTS}, and a pickle is never opened. Save it with safe_serialization=True")
    if (size := (folder / WEIGHTS).stat().st_size) > settings.max_adapter_bytes:
        raise StartupError(
            f"it has {size} bytes. Raise SAGEMAKER_HF_MAX_ADAPTER_BYTES from {settings.max_adapter_bytes}"
        )
    return config


def read_labels(folder: Path) -> Labels:
    labels = convert(_read_json(folder / LABELS), Labels, noun="setting", strict=False)
    if labels.id2label.keys() != set(range(len(labels.id2label))):
        raise StartupError(f"id2label in its {LABELS} must number the labels from 0, with no gap")
    return labels


def require_same_use(folder: Path, config: LoraConfig, base: Path) -> None:
    """Refuse an adapter that was trained with another chat template or pooling, as it would get the base's."""
    for file in (*folder.glob("*.json"), *folder.glob("*_*/config.json"), *folder.glob("chat_template.jinja")):
        _require_small(file, 8 * _MAX_JSON_BYTES)  # a tokenizer's may be large
    if config.task_type == "CAUSAL_LM" and _template_in(folder) not in (None, _template_in(base)):
        raise StartupError(
            f"it has another chat template than the base. {ON_ITS_OWN}, or give the base that template. "
            "If the base's will do, remove the adapter's chat_template.jinja and tokenizer_config.json"
        )
    if _pooling_in(folder) not in (None, _pooling_in(base)):
        raise StartupError(f"its modules.json has other pooling or layers than the base's. {ON_ITS_OWN}")


def _read_json(file: Path) -> dict[str, Any]:
    _require_small(file, _MAX_JSON_BYTES)
    return read_settings(file)


def _require_small(file: Path, most: int) -> None:
    if file.exists() and not (file.is_file() and file.stat().st_size <= most):
        raise StartupError(f"its {file.name} must be a file of up to {most // MIB} MiB")


def _template_in(folder: Path) -> Any:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig", errors="replace").strip()
    template = read_settings(folder / "tokenizer_config.json").get("chat_template")
    return template.strip() if isinstance(template, str) else template


def _pooling_in(folder: Path) -> list[Any] | None:
    """What sentence-transformers does after the encoder. A layer with weights of its own equals no other."""
    if not (modules := Layout(folder).modules):
        return None
    if not all(one.folder.resolve().is_relative_to(folder.resolve()) for one in modules):
        raise StartupError("its modules.json names a folder outside its own")
    steps = {"Pooling": lambda one: one.pooling_modes, "Normalize": lambda one: one.kind}
    return [steps.get(one.kind, lambda one: one)(one) for one in modules if one.kind != "Transformer"]
