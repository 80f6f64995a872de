"""Download a model from S3: an archive, or the files under a prefix."""

import os
from pathlib import Path

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.models.archive import leads_outside


def split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def download(uri: str, target: Path) -> Path:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, key = split(uri)
    try:
        client = boto3.client("s3")
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
        objects = {entry["Key"]: entry for page in pages for entry in page.get("Contents", [])}
        is_file = key in objects and not key.endswith("/")
        prefix = key.rstrip("/") + "/" if key else ""
        below = {name: name.removeprefix(prefix) for name in objects if name.startswith(prefix) and name[-1] != "/"}
        places = {key: "model.tar.gz"} if is_file else below
        if not places:
            raise StartupError(
                f"There is nothing at {uri}. Give a model.tar.gz, or the prefix of a model's files.", 404
            )
        with progress_bar(f"Downloading {uri}", sum(objects[name]["Size"] for name in places)) as advance:
            for name, place in places.items():
                if leads_outside(place):
                    raise StartupError(f"{uri} is refused: the key {name!r} would lead outside the model's folder.")
                (target / place).parent.mkdir(parents=True, exist_ok=True)
                client.download_file(bucket, name, str(target / place), Callback=advance)
                stored_at = objects[name]["LastModified"].timestamp()  # by this, `transform --resume` knows the model
                os.utime(target / place, (stored_at, stored_at))
    except (BotoCoreError, ClientError) as error:
        raise StartupError(f"{uri} cannot be read: {error}. Check the URI and your AWS credentials.") from None
    except OSError as error:
        raise StartupError(f"{uri} cannot be stored: {error}. Make room in TMPDIR.", 507) from None
    return target / "model.tar.gz" if is_file else target
