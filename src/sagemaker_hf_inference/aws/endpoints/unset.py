"""`--unset`: leave a setting out of what an update carries over."""

import logging
from collections.abc import Iterable
from copy import deepcopy

from sagemaker_hf_inference.aws import fields
from sagemaker_hf_inference.aws.endpoints.existing import RESOURCES
from sagemaker_hf_inference.aws.fields import Fields
from sagemaker_hf_inference.errors import AwsError

logger = logging.getLogger(__name__)

AUTOSCALING, SCALING_TARGET = "autoscaling", "scaling-target"  # which are no fields of these resources
CANARY = "canary"

_VARIANT, _ASYNC = f"EndpointConfig.{fields.VARIANT}", "EndpointConfig.AsyncInferenceConfig.OutputConfig"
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
    AUTOSCALING: [],
    SCALING_TARGET: [],
}


def without(resources: dict[str, Fields], names: Iterable[str]) -> dict[str, Fields]:
    kept = deepcopy(resources)
    for name in names:
        removed = [fields.remove(kept, path) for path in _paths_of(name)]
        if removed and not any(removed):  # no error, so that a script can run twice
            logger.warning("There is no %s to unset", name)
    return kept


def _paths_of(name: str) -> list[str]:
    kind, _, key = name.partition(":")
    if kind == "env" and key:
        return [f"Model.PrimaryContainer.Environment.{key}"]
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
