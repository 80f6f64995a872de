"""The options that only endpoints have, and those of them that contradict each other."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from sagemaker_hf_inference.aws.options import require_s3_uri
from sagemaker_hf_inference.errors import AwsError
from sagemaker_hf_inference.settings import MIB

_SERVERLESS_MEMORY = range(1024, 6145, 1024)


@dataclass(frozen=True)
class Hosting:
    instance_type: str | None
    min_instances: int | None
    max_instances: int | None
    scaling_target: float | None
    volume_size: int | None
    startup_timeout: int | None
    download_timeout: int | None
    serverless: bool
    memory: int
    max_concurrency: int
    asynchronous: bool
    async_output: str | None
    multi_model: bool

    def __post_init__(self) -> None:
        if sum((self.serverless, self.asynchronous, self.multi_model)) > 1:
            raise AwsError("Choose one of --serverless, --async and --multi-model.")
        scaling = (self.min_instances, self.max_instances, self.scaling_target)
        instance = (self.instance_type, self.volume_size, self.startup_timeout, self.download_timeout)
        if self.serverless and any(option is not None for option in (*scaling, *instance)):
            raise AwsError("A serverless endpoint has no instances, volume or timeouts to set. Size it with --memory.")
        if self.memory not in _SERVERLESS_MEMORY:
            raise AwsError("--memory must be 1024, 2048, 3072, 4096, 5120 or 6144.")
        if not self.serverless and not (self.instance_type or "").startswith("ml."):
            raise AwsError("Give --instance-type, such as ml.c7i.xlarge, or --serverless.")
        if self.min_instances is not None and self.min_instances < (0 if self.asynchronous else 1):
            raise AwsError("--min-instances must be 1 or more, or 0 with --async.")
        if self.max_instances is not None and self.max_instances < (self.min_instances or 1):
            raise AwsError("--max-instances must be 1 or more, and not below --min-instances.")
        if self.scaling_target is not None and not self.scaling_target > 0:
            raise AwsError("--scaling-target must be above 0.")
        require_s3_uri("--async-output", self.async_output)

    @property
    def has_bounds(self) -> bool:
        return self.min_instances is not None or self.max_instances is not None

    @property
    def default_variables(self) -> dict[str, str]:
        if self.serverless:  # every cold start would wait for Java, and a container gets one request at a time
            return {"SAGEMAKER_HF_SERVER": "native", "SAGEMAKER_MODEL_SERVER_WORKERS": "1"}
        return {"MMS_MAX_REQUEST_SIZE": str(1024 * MIB)} if self.asynchronous else {}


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
            raise AwsError("--alarm-latency is for --create-alarms, and must be above 0.")
        if self.target_model and not self.test_request:
            raise AwsError("--target-model is for --test-request.")
