"""`--unset`: leave a setting out of what an update carries over."""

import logging
from collections.abc import Iterable
from copy import deepcopy

from sagemaker_hf_inference.aws import fields, scripts
from sagemaker_hf_inference.aws.endpoints.existing import RESOURCES
from sagemaker_hf_inference.aws.endpoints.options import ASYNC, FLAG_VARIABLES, MULTI_MODEL, SERVERLESS
from sagemaker_hf_inference.aws.fields import Fields
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import other_names

logger = logging.getLogger(__name__)

AUTOSCALING, SCALING_TARGET, BUCKET, CANARY, CODE = "autoscaling", "scaling-target", "bucket", "canary", "code"

_VARIANT, _ASYNC = f"EndpointConfig.{fields.VARIANT}", "EndpointConfig.AsyncInferenceConfig.OutputConfig"


def _variables(*names: str) -> list[str]:
    return [f"Model.PrimaryContainer.Environment.{name}" for name in names]


# What has no path here is no field of these resources, and is taken away where it is planned.
_PATHS = {
    "vpc": ["Model.VpcConfig", "EndpointConfig.VpcConfig"],
    "network-isolation": ["Model.EnableNetworkIsolation", "EndpointConfig.EnableNetworkIsolation"],
    "kms-key": ["EndpointConfig.KmsKeyId", "EndpointConfig.DataCaptureConfig.KmsKeyId", f"{_ASYNC}.KmsKeyId"],
    "capture": ["EndpointConfig.DataCaptureConfig"],
    "async-output": [f"{_ASYNC}.S3OutputPath", f"{_ASYNC}.S3FailurePath"],
    "ami-version": [f"{_VARIANT}.InferenceAmiVersion"],
    "volume-size": [f"{_VARIANT}.VolumeSizeInGB"],
    "startup-timeout": [f"{_VARIANT}.ContainerStartupHealthCheckTimeoutInSeconds"],
    "download-timeout": [f"{_VARIANT}.ModelDataDownloadTimeoutInSeconds"],
    CANARY: [f"Endpoint.DeploymentConfig.{kind}UpdatePolicy" for kind in ("BlueGreen", "Rolling")],
    "alarm": ["Endpoint.DeploymentConfig.AutoRollbackConfiguration"],
    CODE: _variables(*scripts.VARIABLES),
    **{flag: _variables(name, *other_names(name)) for flag, name in FLAG_VARIABLES.items()},
    ASYNC: ["EndpointConfig.AsyncInferenceConfig"],
    SERVERLESS: [f"{_VARIANT}.ServerlessConfig"],
    MULTI_MODEL: [],
    "memory": [f"{_VARIANT}.ServerlessConfig.MemorySizeInMB"],
    "max-concurrency": [f"{_VARIANT}.ServerlessConfig.MaxConcurrency"],
    BUCKET: [],
    AUTOSCALING: [],
    SCALING_TARGET: [],
}


def without(resources: dict[str, Fields], names: Iterable[str]) -> dict[str, Fields]:
    kept = deepcopy(resources)
    for name in names:
        removed = [fields.remove(kept, path) for path in _paths_of(name)]
        if removed and not any(removed) and name != CODE:  # no error, so that a script can run twice
            logger.warning("There is no %s to unset", name)
    return kept


def _paths_of(name: str) -> list[str]:
    kind, _, key = name.partition(":")
    if kind == "env" and key:
        return _variables(key)
    if kind == "tag" and key:
        return [f"{resource}.Tags.{key}" for resource in RESOURCES]
    if name in _PATHS:
        return _PATHS[name]
    if name.startswith(tuple(f"{resource}." for resource in RESOURCES)) and not name.endswith(".VariantName"):
        return [name]
    raise AwsError(
        f"--unset {name} is unknown. It takes env:NAME, tag:KEY, a field such as EndpointConfig.ExplainerConfig, "
        f"or one of: {', '.join(_PATHS)}."
    )
