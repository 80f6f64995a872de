"""Put a model in S3, and take away what we put there."""

import tempfile
from functools import cached_property, partial
from pathlib import Path

from sagemaker_hf_inference.aws.account import Account, translated_errors
from sagemaker_hf_inference.aws.undo import Undo
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.models.source import LocalModel, split_s3_uri

_METADATA = {"uploaded-by": "sagemaker-hf"}


class Bucket:
    """Where uploads go: by default the bucket of SageMaker's SDK and its usual role, which is made if it is missing."""

    def __init__(self, account: Account, name: str | None) -> None:
        self._account, self._given_name = account, name
        self._is_needed = False

    def uri(self, key: str) -> str:
        """The address of `key`. Asking for one makes nothing yet."""
        self._is_needed = True
        name = self._given_name or f"sagemaker-{self._account.region}-{self._owner['ExpectedBucketOwner']}"
        return f"s3://{name}/{key}"

    @cached_property
    def _owner(self) -> dict[str, str]:
        """Whose the default bucket must be, as anyone could have taken a name so easy to guess."""
        if self._given_name:
            return {}
        return {"ExpectedBucketOwner": self._account.find("sts", "get_caller_identity").get("Account", "ACCOUNT")}

    def create_if_needed(self, undo: Undo) -> None:
        if self._given_name or not self._is_needed:
            return
        account = self._account
        name, _ = split_s3_uri(self.uri(""))
        if not account.find("s3", "head_bucket", Bucket=name, **self._owner):
            delete = partial(account.remove, "s3", "delete_bucket", Bucket=name, **self._owner)
            undo.add_removal(f"the bucket {name}", delete)
            place = {"CreateBucketConfiguration": {"LocationConstraint": account.region}}
            account.call("s3", "create_bucket", Bucket=name, **({} if account.region == "us-east-1" else place))

    def upload(self, undo: Undo, source: Path | LocalModel, uri: str, kms_key: str | None) -> None:
        """Upload a file, or a model's folder once it is packed."""
        account = self._account
        bucket, key = split_s3_uri(uri)
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
        where = {"Bucket": bucket, "Key": key, "ExtraArgs": {"Metadata": _METADATA, **self._owner, **encryption}}
        if account.dry_run:
            shown = str(source) if isinstance(source, Path) else f"{source.folder}, packed"
            account.call("s3", "upload_file", Filename=shown, **where)
            return
        with tempfile.TemporaryDirectory() as scratch:
            if isinstance(source, LocalModel):
                packed = Path(scratch, "model.tar.gz")
                archive.pack(Path(source.folder), packed, source.script)
                source = packed
            undo.add_removal(uri, partial(remove, account, uri))
            with progress_bar(f"Uploading to {uri}", source.stat().st_size) as advance, translated_errors("The upload"):
                account.client("s3").upload_file(str(source), Callback=advance, **where)


def remove(account: Account, uri: str) -> None:
    """Delete our uploads at `uri` or below it. What others have added there stays."""
    bucket, prefix = split_s3_uri(uri)
    for entry in account.find_all("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix):
        if account.find("s3", "head_object", Bucket=bucket, Key=entry["Key"]).get("Metadata") == _METADATA:
            account.call("s3", "delete_object", Bucket=bucket, Key=entry["Key"])
