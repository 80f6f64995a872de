"""The kinds of endpoint, and the configuration of each."""

from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.aws.scaling import VARIANT
from sagemaker_hf_inference.errors import AwsError
from sagemaker_hf_inference.settings import MIB

_START_SECONDS = 1200  # room to download, install requirements and compile
_SERVERLESS_MEMORY = range(1024, 6145, 1024)


@dataclass
class Hosting:
    instance_type: str | None
    min_instances: int | None
    max_instances: int | None
    serverless: bool
    memory: int
    max_concurrency: int
    asynchronous: bool
    multi_model: bool

    def __post_init__(self) -> None:
        has_instances = self.instance_type or self.min_instances or self.max_instances
        faults = {
            "Choose one of --serverless, --async and --multi-model.": self.serverless
            + self.asynchronous
            + self.multi_model
            > 1,
            "A serverless endpoint has no instances. Size it with --memory.": self.serverless and has_instances,
            "--memory must be 1024, 2048, 3072, 4096, 5120 or 6144.": self.memory not in _SERVERLESS_MEMORY,
            "Give --instance-type, such as ml.c7i.xlarge, or --serverless.": not self.serverless
            and not (self.instance_type or "").startswith("ml."),
            "--min-instances must be 1 or more.": self.min_instances is not None and self.min_instances < 1,
            "--max-instances must not be below --min-instances.": self.max_instances is not None
            and self.max_instances < (self.min_instances or 1),
        }
        if message := next((message for message, applies in faults.items() if applies), None):
            raise AwsError(message)

    @property
    def environment(self) -> dict[str, str]:
        if self.serverless:  # every cold start would wait for Java, and a container gets one request at a time
            return {"SAGEMAKER_HF_SERVER": "native", "SAGEMAKER_MODEL_SERVER_WORKERS": "1"}
        return {"MMS_MAX_REQUEST_SIZE": str(1024 * MIB)} if self.asynchronous else {}

    def variant(self, model_name: str, running: int) -> dict[str, Any]:
        """The production variant. An update keeps the instances that are `running`, within any given bounds."""
        variant = {"VariantName": VARIANT, "ModelName": model_name}
        if self.serverless:
            return variant | {
                "ServerlessConfig": {"MemorySizeInMB": self.memory, "MaxConcurrency": self.max_concurrency}
            }
        count = max(running, self.min_instances or 1)
        return variant | {
            "InstanceType": self.instance_type,
            "InitialInstanceCount": min(count, self.max_instances or self.min_instances or count),
            "ContainerStartupHealthCheckTimeoutInSeconds": _START_SECONDS,
        }
