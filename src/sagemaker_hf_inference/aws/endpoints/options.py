"""The options that only endpoints have, and those of them that contradict each other."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from sagemaker_hf_inference.aws import artifacts
from sagemaker_hf_inference.aws.fields import VARIANT, Fields
from sagemaker_hf_inference.aws.options import Container, Controls, require_s3_uri
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import MIB

SERVERLESS, ASYNC, MULTI_MODEL = "serverless", "async", "multi-model"  # the kinds, as their flags name them
FLAG_VARIABLES = {
    "revision": "HF_MODEL_REVISION",
    "task": "HF_TASK",
    "server": "SAGEMAKER_HF_SERVER",
    "engine": "SAGEMAKER_HF_ENGINE",
    "precision": "SAGEMAKER_HF_PRECISION",
}

_SERVERLESS_MEMORY = range(1024, 6145, 1024)
_DEFAULT_VARIABLES = {
    # Every cold start would wait for Java, and a container gets one request at a time.
    SERVERLESS: {"SAGEMAKER_HF_SERVER": "native", "SAGEMAKER_MODEL_SERVER_WORKERS": "1"},
    ASYNC: {"MMS_MAX_REQUEST_SIZE": str(1024 * MIB)},
}


def kinds_of(resources: dict[str, Fields]) -> set[str]:
    """An endpoint's kind. A real-time one with one model has none."""
    config = resources["EndpointConfig"]
    has = {
        SERVERLESS: "ServerlessConfig" in config.get(VARIANT, {}),
        ASYNC: "AsyncInferenceConfig" in config,
        MULTI_MODEL: artifacts.is_multi_model(resources["Model"].get("PrimaryContainer", {})),
    }
    return {kind for kind in has if has[kind]}


def default_variables(kinds: set[str]) -> dict[str, str]:
    return {name: value for kind in kinds for name, value in _DEFAULT_VARIABLES.get(kind, {}).items()}


@dataclass(frozen=True)
class Hosting:
    """In an update, what is None stays as it is."""

    instance_type: str | None
    min_instances: int | None
    max_instances: int | None
    scaling_target: float | None
    volume_size: int | None
    startup_timeout: int | None
    download_timeout: int | None
    serverless: bool | None
    memory: int | None
    max_concurrency: int | None
    asynchronous: bool | None
    async_output: str | None
    multi_model: bool | None

    def __post_init__(self) -> None:
        if len(self.kinds) > 1:
            raise AwsError("Choose one of --serverless, --async and --multi-model.")
        if self.memory not in (None, *_SERVERLESS_MEMORY):
            raise AwsError("--memory must be 1024, 2048, 3072, 4096, 5120 or 6144.")
        if self.max_instances is not None and self.max_instances < (self.min_instances or 1):
            raise AwsError("--max-instances must be 1 or more, and not below --min-instances.")
        if self.scaling_target is not None and not self.scaling_target > 0:
            raise AwsError("--scaling-target must be above 0.")
        require_s3_uri("--async-output", self.async_output)

    def completed(self, kept_kinds: set[str], kept_type: str | None) -> "Hosting":
        """These options with the endpoint's kind and instance type where they give none, checked as a whole."""
        kinds = self.kinds | {kind for kind in kept_kinds if self._choices[kind] is None}
        if self.instance_type and not self.serverless:
            kinds.discard(SERVERLESS)
        if len(kinds) > 1:
            old, new = min(kinds - self.kinds), min(self.kinds or kinds)
            ways = {SERVERLESS: "give --instance-type", MULTI_MODEL: f"give one MODEL and --unset {old}"}
            way = ways.get(old, f"add --unset {old}")
            raise AwsError(f"The endpoint is {old}, and cannot be {new} as well. To change its kind, {way}.")
        whole = replace(
            self,
            instance_type=self.instance_type or (None if SERVERLESS in kinds else kept_type),
            serverless=SERVERLESS in kinds,
            asynchronous=ASYNC in kinds,
            multi_model=MULTI_MODEL in kinds,
        )
        whole._check()
        return whole

    def _check(self) -> None:
        scaling = (self.min_instances, self.max_instances, self.scaling_target)
        instance = (self.instance_type, self.volume_size, self.startup_timeout, self.download_timeout)
        if self.serverless and any(option is not None for option in (*scaling, *instance)):
            raise AwsError(
                "A serverless endpoint has no instances, volume or timeouts to set. Leave those flags out and size it "
                "with --memory, or give --instance-type without --serverless."
            )
        if not self.serverless and not (self.instance_type or "").startswith("ml."):
            raise AwsError("Give --instance-type, such as ml.c7i.xlarge, or make a new endpoint with --serverless.")
        if not self.serverless and (self.memory, self.max_concurrency) != (None, None):
            raise AwsError("--memory and --max-concurrency are only for a serverless endpoint. Leave them out.")
        if self.min_instances is not None and self.min_instances < (0 if self.asynchronous else 1):
            raise AwsError(f"--min-instances must be 1 or more{'' if self.multi_model else ', or 0 with --async'}.")

    @property
    def _choices(self) -> dict[str, bool | None]:
        return {SERVERLESS: self.serverless, ASYNC: self.asynchronous, MULTI_MODEL: self.multi_model}

    @property
    def kinds(self) -> set[str]:
        return {kind for kind, is_chosen in self._choices.items() if is_chosen}

    @property
    def has_bounds(self) -> bool:
        return self.min_instances is not None or self.max_instances is not None


@dataclass(frozen=True)
class Safeguards:
    canary: int | None
    alarms: Sequence[str]
    create_alarms: bool
    alarm_latency: float | None
    test_request: str | os.PathLike[str] | None
    target_model: str | None

    def __post_init__(self) -> None:
        if self.canary is not None and not 1 <= self.canary <= 50:
            raise AwsError("--canary must be from 1 to 50 percent.")
        if self.alarm_latency is not None and not (self.create_alarms and self.alarm_latency > 0):
            raise AwsError("--alarm-latency must be above 0, and needs --create-alarms.")
        if self.target_model and not self.test_request:
            raise AwsError("--target-model needs --test-request.")


@dataclass(frozen=True)
class Options:
    container: Container
    controls: Controls
    hosting: Hosting
    safeguards: Safeguards
    bucket: str | None
    override: dict[str, Fields]
    unset: Collection[str]
