"""A container's environment variables: which carry over, which cannot work, and which may be printed."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from sagemaker_hf_inference.errors import AwsError
from sagemaker_hf_inference.settings import Settings, other_names

MAX_VALUE_BYTES = 1024

_MAX_TOTAL_BYTES = 32 * 1024
_RECORD_TAG, _TAG_LENGTH = "sagemaker-hf:variables-", 256
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL", re.IGNORECASE)
_SETTING_PREFIXES = ("SAGEMAKER_", "HF_", "MMS_")


def from_flags(env: Mapping[str, object] | None, **flags: str | None) -> dict[str, str]:
    """`env`, and the variables that stand for flags."""
    chosen = {name: value for name, value in flags.items() if value}
    return {name: str(value) for name, value in (env or {}).items()} | chosen


def record(names: Collection[str]) -> dict[str, str]:
    """Tags that list the variables which we set, so that the next update can tell them from those to carry over."""
    text = ":".join(sorted(names))
    starts = range(0, len(text) or 1, _TAG_LENGTH)
    return {f"{_RECORD_TAG}{number:02}": text[start : start + _TAG_LENGTH] for number, start in enumerate(starts, 1)}


def set_by_us(environment: Mapping[str, str], tags: Mapping[str, str], *, is_our_model: bool) -> set[str]:
    """The names that `record` put in a model's tags.

    A model of ours with no record is from a release that carried nothing over, so all its variables count.
    """
    parts = [value for key, value in sorted(tags.items()) if key.startswith(_RECORD_TAG)]
    return set("".join(parts).split(":") if parts else environment if is_our_model else ())


def carried_over(earlier: Mapping[str, str], given: Mapping[str, str], ours: Collection[str]) -> dict[str, str]:
    """Others' variables, but for those that would override `given` or keep the earlier model in service."""
    dropped = {*ours, "HF_MODEL_ID", *(other for name in given for other in other_names(name))}
    if earlier.get("HF_MODEL_ID") != given.get("HF_MODEL_ID"):
        dropped.add("HF_MODEL_REVISION")
    return {name: value for name, value in earlier.items() if name not in dropped}


def check(environment: Mapping[str, str], settings: Settings) -> None:
    for name, value in environment.items():
        if len(value.encode()) > MAX_VALUE_BYTES:
            raise AwsError(f"{name} is longer than SageMaker's {MAX_VALUE_BYTES:,} bytes. Put it in the model's files.")
    if sum(len((name + value).encode()) for name, value in environment.items()) > _MAX_TOTAL_BYTES:
        raise AwsError("The variables are longer than SageMaker's 32 KB in all. Put some in the model's files.")
    if settings.api_key:
        raise AwsError(
            "With SAGEMAKER_HF_API_KEY every request would be refused, as SageMaker passes no Authorization header on. "
            "IAM guards it there. Leave the variable out, or remove it with --unset env:SAGEMAKER_HF_API_KEY."
        )


def masked(fields: Any, given: Mapping[str, str]) -> Any:
    """A request as it may be printed. Others' variables can hold a secret under any name."""
    if not isinstance(fields, dict):
        return fields
    return {
        key: {name: shown(name, text, given) for name, text in value.items()}
        if key == "Environment"
        else masked(value, given)
        for key, value in fields.items()
    }


def shown(name: str, value: str, given: Mapping[str, str]) -> str:
    """A variable's value as it may be printed: only a setting, or what this command was given, and never a secret."""
    is_plain = name.startswith(_SETTING_PREFIXES) or given.get(name) == value
    return value if is_plain and not _SECRET_NAME.search(name) else "****"
