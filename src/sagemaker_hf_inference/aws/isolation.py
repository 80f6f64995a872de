"""Refuse a model that must download something, where its container will have no network."""

import logging
import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import IO

from sagemaker_hf_inference.aws.account import Account, CallError, translated_errors
from sagemaker_hf_inference.aws.artifacts import Artifacts
from sagemaker_hf_inference.aws.repacking import Repacked
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.models.adapter import BASE, Adapter
from sagemaker_hf_inference.models.source import LocalModel, split_s3_uri

logger = logging.getLogger(__name__)

_MAX_ARCHIVE_BYTES, _MAX_FILE_BYTES = 2**28, 2**20  # that are read in search of requirements
_IN_ARCHIVE = re.compile(r"(\./)?([^/]+/)?code/requirements\.txt")
_REQUIREMENT = re.compile(rb"^[ \t]*[^#\s]", re.MULTILINE)
_NO_INDEX = re.compile(rb"^[ \t]*--no-index\b", re.MULTILINE)


def check(account: Account, artifacts: Artifacts, environment: Mapping[str, str]) -> None:
    if not _is_on(environment, "HF_HUB_OFFLINE"):  # which says that the image's cache holds the model
        _check_weights(artifacts, environment)
    if _is_on(environment, "PIP_NO_INDEX"):
        return
    for place, text in _requirements(account, artifacts):
        if _REQUIREMENT.search(text) and not _NO_INDEX.search(text):
            raise AwsError(
                f"Under network isolation, pip cannot install the requirements.txt of {place}. Build its packages into "
                "the image and remove it, or put their wheels beside it and add `--no-index` and `--find-links .`."
            )


def _is_on(environment: Mapping[str, str], name: str) -> bool:
    return environment.get(name, "").lower() in ("1", "true", "yes", "on")


def _check_weights(artifacts: Artifacts, environment: Mapping[str, str]) -> None:
    if model_id := environment.get("HF_MODEL_ID"):
        raise AwsError(
            f"Under network isolation, {model_id} cannot be fetched from the Hub. "
            f"Run `hf download {model_id} --local-dir model`, and give that folder."
        )
    for model in artifacts.uploads.values():
        adapter = Adapter.of(Path(model.folder)) if isinstance(model, LocalModel) else None
        if adapter and not (adapter.local_base() or adapter.has_whole_weights):
            raise AwsError(
                f"Under network isolation, the adapter's base, {adapter.base_name}, cannot be fetched from the Hub. "
                f"Save it in {adapter.folder / BASE}."
            )


def _requirements(account: Account, artifacts: Artifacts) -> Iterator[tuple[object, bytes]]:
    for upload in artifacts.uploads.values():
        source = upload.new_script if isinstance(upload, Repacked) else upload
        if isinstance(source, Path):
            with source.open("rb") as file:
                yield source, _in_archive(file)
        elif source and source.requirements:
            yield Path(source.requirements).parent, Path(source.requirements).read_bytes()
    if artifacts.uri and not artifacts.uploads:
        try:
            yield artifacts.uri, _in_s3(account, artifacts.uri)
        except CallError as error:  # only the role must be able to read it
            logger.warning("Could not see whether %s has a requirements.txt. %s", artifacts.uri, error)


def _in_s3(account: Account, uri: str) -> bytes:
    is_prefix = uri.endswith("/")
    bucket, key = split_s3_uri(f"{uri}code/requirements.txt" if is_prefix else uri)
    if not (found := account.find("s3", "get_object", Bucket=bucket, Key=key)):
        return b""
    with translated_errors(f"Reading {uri}"), closing(found["Body"]) as body:
        return body.read(_MAX_FILE_BYTES) if is_prefix else _in_archive(body)


def _in_archive(stream: IO[bytes]) -> bytes:
    """The requirements, if they come before the bulk of the weights. What this misses stops the container's start."""
    try:
        with tarfile.open(fileobj=stream, mode="r|*") as tar:
            for member in tar:
                if member.isfile() and _IN_ARCHIVE.fullmatch(member.name) and (file := tar.extractfile(member)):
                    return file.read(_MAX_FILE_BYTES)
                if member.offset_data + member.size > _MAX_ARCHIVE_BYTES:
                    break
    except (tarfile.TarError, *archive.DAMAGE) as error:
        logger.warning("Could not see whether the archive has a requirements.txt: %s", error)
    return b""
