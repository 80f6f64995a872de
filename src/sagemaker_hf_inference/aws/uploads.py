"""Put a model in S3, and take away what we put there."""

import tempfile
from pathlib import Path

from sagemaker_hf_inference.aws.account import Account, Undo, explained
from sagemaker_hf_inference.errors import AwsError
from sagemaker_hf_inference.models import archive, contents, s3
from sagemaker_hf_inference.models.source import fetch
from sagemaker_hf_inference.progress import progress_bar
from sagemaker_hf_inference.settings import Settings

_MARK = {"uploaded-by": "sagemaker-hf"}


class Bucket:
    """Where uploads go: by default the bucket of SageMaker's SDK and its usual role. It is made if it is missing."""

    def __init__(self, account: Account, name: str | None, undo: Undo) -> None:
        self._account, self._undo = account, undo
        self._name, self._owner = name, dict[str, str]()

    @property
    def name(self) -> str:
        if self._name is None:
            number = self._account.find("sts", "get_caller_identity").get("Account", "ACCOUNT")
            # Anyone could have taken a name so easy to guess.
            self._name, self._owner = f"sagemaker-{self._account.region}-{number}", {"ExpectedBucketOwner": number}
            if not self._account.find("s3", "head_bucket", Bucket=self._name, **self._owner):
                place = {"CreateBucketConfiguration": {"LocationConstraint": self._account.region}}
                self._account.call(
                    "s3", "create_bucket", Bucket=self._name, **({} if self._account.region == "us-east-1" else place)
                )
        return self._name

    def upload(self, source: Path, key: str, settings: Settings) -> str:
        """Upload an archive, or a folder once it is packed, and give the URI."""
        account, uri = self._account, f"s3://{self.name}/{key}"
        where = {"Bucket": self.name, "Key": key, "ExtraArgs": {"Metadata": _MARK, **self._owner}}
        if account.dry_run:
            account.call("s3", "upload_file", Filename=f"{source}{', packed' * source.is_dir()}", **where)
            return uri
        with tempfile.TemporaryDirectory() as scratch:
            if source.is_dir():
                model, source = fetch(str(source), settings, Path(scratch)), Path(scratch, "model.tar.gz")
                archive.pack(Path(model.folder), source, model.script)
            self._undo.add(f"delete {uri}", lambda: remove(account, uri))
            with progress_bar(f"Uploading to {uri}", source.stat().st_size) as advance, explained("The upload"):
                account.client("s3").upload_file(str(source), Callback=advance, **where)
        return uri

    def upload_each(self, folder: Path, prefix: str, settings: Settings) -> str:
        """Upload each archive or folder in `folder` as one model of a multi-model endpoint."""
        entries = [entry for entry in sorted(folder.glob("*")) if entry.is_dir() or entry.name.endswith(".tar.gz")]
        models = [entry for entry in entries if not contents.is_left_out(entry)]
        contents.report_left_out([entry for entry in entries if entry not in models], folder)
        if not models or (folder / "config.json").exists():
            raise AwsError(f"With --multi-model, {folder} must hold a folder or a .tar.gz for each model.")
        for model in models:
            self.upload(model, f"{prefix}/{model.name.removesuffix('.tar.gz')}.tar.gz", settings)
        return f"s3://{self.name}/{prefix}/"


def remove(account: Account, uri: str) -> None:
    """Delete our uploads at `uri` or below it. What others have added there stays."""
    bucket, prefix = s3.split(uri)
    page: dict[str, str] = {}
    while True:
        listing = account.find("s3", "list_objects_v2", Bucket=bucket, Prefix=prefix, **page)
        for key in (entry["Key"] for entry in listing.get("Contents", [])):
            about = account.find("s3", "head_object", Bucket=bucket, Key=key)
            if about.get("Metadata") == _MARK:
                account.call("s3", "delete_object", Bucket=bucket, Key=key)
        if not listing.get("IsTruncated"):
            return
        page = {"ContinuationToken": listing["NextContinuationToken"]}
