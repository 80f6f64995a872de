"""The options that endpoints and batch jobs share."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from sagemaker_hf_inference.aws import versions
from sagemaker_hf_inference.aws.fields import VARIANT, Fields, given
from sagemaker_hf_inference.core.errors import AwsError

Override = str | os.PathLike[str] | Mapping[str, Any]

_OUR_NAMES = {"ModelName", "EndpointConfigName", "EndpointName", "TransformJobName", "VariantName"}


@dataclass(frozen=True)
class Container:
    """In an update, a model, image or role that is "" stays as it is."""

    model: str
    image: str
    role: str
    environment: Mapping[str, str] = field(default_factory=dict)
    code: str | None = None
    multi_model: bool = False
    drops_code: bool = False


@dataclass(frozen=True)
class Controls:
    """What a production account asks for. In an update, each one that is not given stays as it is."""

    subnets: Sequence[str] = ()
    security_groups: Sequence[str] = ()
    network_isolation: bool = False
    kms_key: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    capture: str | None = None
    ami_version: str | None = None

    def __post_init__(self) -> None:
        if reserved := sorted(self.tags.keys() - versions.users_tags(self.tags).keys()):
            raise AwsError(f"The tag {reserved[0]} starts with a prefix that AWS or we keep. Give it another name.")
        require_s3_uri("--capture", self.capture)

    @property
    def model_fields(self) -> Fields:
        network = given(Subnets=list(self.subnets), SecurityGroupIds=list(self.security_groups))
        return given(VpcConfig=network, EnableNetworkIsolation=self.network_isolation or None, Tags=dict(self.tags))


def require_s3_uri(flag: str, uri: str | None) -> None:
    if uri and not uri.startswith("s3://"):
        raise AwsError(f"{flag} is {uri!r}, but must be an s3:// prefix.")


def read_override(override: Override | None, resources: Collection[str]) -> dict[str, Fields]:
    """A merge patch for each resource, from a JSON or YAML file or a dict."""
    patches: Any = override or {}
    if isinstance(patches, str | os.PathLike):
        try:
            patches = yaml.safe_load(Path(patches).expanduser().read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise AwsError(f"--override must be a JSON or YAML file that can be read: {error}") from None
    if not isinstance(patches, Mapping) or not all(
        name in resources and isinstance(patch, Mapping) for name, patch in patches.items()
    ):
        raise AwsError(f"At its top, --override may have only these, each with an object: {', '.join(resources)}.")
    return {name: _as_patch(name, dict(patches.get(name, {}))) for name in resources}


def _as_patch(resource: str, fields: Fields) -> Fields:
    """Check a resource's override, and take its tags and variant out of their lists, as `fields.py` has them."""
    try:
        if isinstance(fields.get("Tags"), list):
            fields["Tags"] = {tag["Key"]: tag["Value"] for tag in fields["Tags"]}
        if isinstance(fields.get(VARIANT), list):
            (fields[VARIANT],) = fields[VARIANT]
        variant, _, _ = [dict(fields.get(name, {})) for name in (VARIANT, "PrimaryContainer", "Tags")]
    except (TypeError, KeyError, ValueError):
        raise AwsError(
            f"In --override, {resource} may have one production variant, one PrimaryContainer, "
            "and Tags that each have a Key and a Value."
        ) from None
    names = _OUR_NAMES & {*fields, *variant}
    more_containers = {"Containers", "ShadowProductionVariants"} & {*fields}
    if ours := sorted(names | more_containers):
        raise AwsError(f"--override cannot set {ours[0]}: this command names its resources, and runs one container.")
    return fields
