"""The names and tags by which we know what we made, and so what we may remove."""

import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.uploads import Bucket
from sagemaker_hf_inference.core.errors import AwsError

OWNER_TAG = "sagemaker-hf:made-for"
UPLOAD_TAG = "sagemaker-hf:upload"  # on a model: the files that go when no version uses them
BUCKET_TAG = "sagemaker-hf:bucket"  # on a model: --bucket
UNGUARDED_TAG = "sagemaker-hf:unguarded"  # on a configuration: the endpoint's last canary and alarms were unset

_RESERVED_TAGS = ("sagemaker-hf:", "aws:")
_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")
_VERSION = re.compile(r".+-\d{8}-\d{6}-[0-9a-f]{4}")


@dataclass(frozen=True)
class Version:
    """One deployment or job: where it goes, and what its resources are called."""

    account: Account
    bucket: Bucket
    owner: str  # the endpoint's name, or the start of the job's
    name: str
    scratch: Path


def new_name(owner: str) -> str:
    """A name for one deployment's resources, since models and configurations cannot be changed."""
    if not _NAME.fullmatch(owner):
        raise AwsError(f"The name {owner!r} must be up to 63 letters, digits and inner hyphens.")
    return f"{owner[:40].rstrip('-')}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def is_ours(owner: str, name: str, tags: Mapping[str, str]) -> bool:
    """Whether we made a model or a configuration. The tag alone could have come with someone's copy of one."""
    return tags.get(OWNER_TAG) == owner and bool(_VERSION.fullmatch(name))


def tags_of(account: Account, arn: str) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in account.find_all("sagemaker", "list_tags", "Tags", ResourceArn=arn)}


def users_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """The tags that are neither ours nor AWS's own."""
    return {key: value for key, value in tags.items() if not key.lower().startswith(_RESERVED_TAGS)}
