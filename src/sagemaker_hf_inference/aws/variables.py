"""A container's environment variables: which carry over, which cannot work, and which may be printed."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import Settings, other_names

MAX_VALUE_BYTES = 1024

_MAX_TOTAL_BYTES = 32 * 1024
_DEFAULTS_TAG = "sagemaker-hf:default-variables"
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL", re.IGNORECASE)
_SETTING_PREFIXES = ("SAGEMAKER_", "HF_", "MMS_")


def from_flags(env: Mapping[str, object] | None, **flags: str | None) -> dict[str, str]:
    """`env`, and the variables that stand for flags."""
    chosen = {name: value for name, value in flags.items() if value}
    return {name: str(value) for name, value in (env or {}).items()} | chosen


def record(defaults: Collection[str]) -> dict[str, str]:
    """A tag that lists the variables which came with the endpoint's kind, and so go with it."""
    return {_DEFAULTS_TAG: ":".join(sorted(defaults))}


def recorded(tags: Mapping[str, str]) -> list[str] | None:
    """The names that `record` put in a model's tags, if it did."""
    return tags[_DEFAULTS_TAG].split(":") if _DEFAULTS_TAG in tags else None


def carried_over(earlier: Mapping[str, str], given: Mapping[str, str], *, has_model: bool) -> dict[str, str]:
    """The earlier variables, less those that would override `given` or that belong to a model which is replaced."""
    dropped = {other for name in given for other in other_names(name)}
    model_id = given.get("HF_MODEL_ID")
    if (has_model or model_id) and model_id != earlier.get("HF_MODEL_ID"):
        dropped |= {"HF_MODEL_ID", "HF_MODEL_REVISION"}
        if model_id:  # trust in one repository's code is none in another's
            dropped.add("HF_TRUST_REMOTE_CODE")
    return {name: value for name, value in earlier.items() if name not in dropped}


def with_defaults(environment: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
    """Add the defaults for settings that no variable gives."""
    missing = {name: value for name, value in defaults.items() if environment.keys().isdisjoint(other_names(name))}
    return {**missing, **environment}


def check(environment: Mapping[str, str], settings: Settings) -> None:
    for name, value in environment.items():
        if len(value.encode()) > MAX_VALUE_BYTES:
            raise AwsError(f"{name} is longer than SageMaker's {MAX_VALUE_BYTES:,} bytes. Put it in the model's files.")
    if sum(len((name + value).encode()) for name, value in environment.items()) > _MAX_TOTAL_BYTES:
        raise AwsError("The variables are longer than SageMaker's 32 KB in all. Put some in the model's files.")
    if settings.api_key:
        raise AwsError(
            "With SAGEMAKER_HF_API_KEY every request would be refused, as SageMaker passes no Authorization header on. "
            "IAM guards it there. Leave the variable out and, in an update, add --unset env:SAGEMAKER_HF_API_KEY."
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
