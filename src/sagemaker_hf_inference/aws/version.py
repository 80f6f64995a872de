"""One deployment, job or build: its name, its uploads, and the tags by which we know later what we may remove."""

import re
import secrets
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws.account import Account, s3_object, translated_errors
from sagemaker_hf_inference.aws.api import as_request
from sagemaker_hf_inference.aws.options import Options
from sagemaker_hf_inference.aws.undo import Undo
from sagemaker_hf_inference.core.progress import progress_bar

OWNER_TAG = "sagemaker-hf:made-for"
UNGUARDED_TAG = "sagemaker-hf:unguarded"  # on a configuration: the endpoint's last canary and alarms were unset
# On a model:
UPLOAD_TAG = "sagemaker-hf:upload"  # the files that go when no version uses them
BUCKET_TAG = "sagemaker-hf:bucket"  # --bucket, or "" for the default
CHOSEN_TAG = "sagemaker-hf:chosen-variables"  # those that the endpoint's kind would have set, had its user not

_OUR_UPLOAD = {"uploaded-by": "sagemaker-hf"}
_VERSION_NAME = re.compile(r".+-\d{8}-\d{6}-[0-9a-f]{4}")


class Version:
    """Models and configurations cannot be changed, so each deployment makes its own, under a new `name`."""

    def __init__(self, owner: str, account: Account, bucket: str | None, scratch: str) -> None:
        self.owner = owner  # the endpoint's name, or the start of the job's
        self.name = f"{owner[:40].rstrip('-')}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        self.account, self.scratch = account, Path(scratch)
        self.bucket = bucket  # None for the default
        self._needs_default_bucket = False

    @classmethod
    def of(cls, options: Options, scratch: str) -> "Version":
        return cls(options.name, Account(options.region, options.dry_run, options.variables), options.bucket, scratch)

    @property
    def default_bucket(self) -> str:
        """That of SageMaker's SDK, which its usual role may read."""
        return f"sagemaker-{self.account.region}-{self.account.id}"

    @property
    def _bucket_owner(self) -> dict[str, str]:
        """Whose the default bucket must be, as anyone could have taken a name so easy to guess."""
        return {} if self.bucket else {"ExpectedBucketOwner": self.account.id}

    def uri(self, key: str) -> str:
        """The address of `key` among the owner's files. Asking for one makes nothing yet."""
        self._needs_default_bucket = not self.bucket
        return f"s3://{self.bucket or self.default_bucket}/sagemaker-hf/{self.owner}/{key}"

    def create_bucket_if_needed(self, undo: Undo) -> None:
        if not self._needs_default_bucket:
            return
        account, name = self.account, self.default_bucket
        if not account.find("s3", "head_bucket", Bucket=name, **self._bucket_owner):
            delete = partial(account.remove, "s3", "delete_bucket", Bucket=name, **self._bucket_owner)
            undo.add_removal(f"the bucket {name}", delete)
            place = {"CreateBucketConfiguration": {"LocationConstraint": account.region}}
            account.call("s3", "create_bucket", Bucket=name, **({} if account.region == "us-east-1" else place))

    def upload(self, undo: Undo, file: Path, uri: str, kms_key: str | None) -> None:
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
        where = s3_object(uri) | {"ExtraArgs": {"Metadata": _OUR_UPLOAD, **self._bucket_owner, **encryption}}
        if self.account.dry_run:
            self.account.call("s3", "upload_file", Filename=str(file), **where)
            return
        undo.add_removal(uri, partial(remove_uploads, self.account, uri))
        with progress_bar(f"Uploading to {uri}", file.stat().st_size) as advance, translated_errors("The upload"):
            self.account.client("s3").upload_file(str(file), Callback=advance, **where)


def is_ours(owner: str, name: str, tags: Mapping[str, str]) -> bool:
    """Whether we made a model or a configuration. The tag alone could have come with someone's copy of one."""
    return tags.get(OWNER_TAG) == owner and bool(_VERSION_NAME.fullmatch(name))


def remove_uploads(account: Account, prefix: str) -> None:
    """Delete our uploads at `prefix` or below it. What others have added there stays."""
    for uri, _ in account.objects(prefix):
        if account.find("s3", "head_object", **s3_object(uri)).get("Metadata") == _OUR_UPLOAD:
            account.call("s3", "delete_object", **s3_object(uri))


def change_tags(account: Account, undo: Undo, arn: str, old: Mapping[str, str], new: Mapping[str, str]) -> None:
    def change(old: Mapping[str, str], new: Mapping[str, str]) -> None:
        if gone := sorted(old.keys() - new.keys()):
            account.call("sagemaker", "delete_tags", ResourceArn=arn, TagKeys=gone)
        if changed := {key: value for key, value in new.items() if old.get(key) != value}:
            account.call("sagemaker", "add_tags", **as_request({"ResourceArn": arn, "Tags": changed}))

    if old != new:
        undo.add(f"put back the tags of {arn}", partial(change, new, old))
        change(old, new)
