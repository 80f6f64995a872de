"""Make calls to AWS. All go through here, which is what makes a dry run and plain error messages possible."""

import io
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from functools import cached_property
from itertools import count, islice
from typing import IO, Any, TypeVar

import boto3
from botocore import xform_name
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.loaders import create_loader

from sagemaker_hf_inference.aws import api
from sagemaker_hf_inference.aws.api import Fields
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.models.source import split_s3_uri

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

POLL_SECONDS = 10
MAX_FAILED_POLLS = 90  # in a row
BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting", "InProgress", "Stopping")

_MAX_STALE_POLLS, _CONSISTENCY_ATTEMPTS = 12, 7
# SageMaker gives a model 60 s to answer.
_CLIENTS = Config(connect_timeout=10, read_timeout=70, retries={"mode": "standard", "total_max_attempts": 5})
_OTHERWISE = {
    "sagemaker-runtime": Config(max_pool_connections=1024),  # for the clients of `bench` and `compare`
    # Few regions have the price list, and a command should not wait long for a mere note.
    "pricing": Config(region_name="us-east-1", connect_timeout=3, read_timeout=10, retries={"total_max_attempts": 2}),
}
_ABSENT = re.compile(r"Could not find|does not exist|Not ?Found|NoSuch|^404", re.IGNORECASE)
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL", re.IGNORECASE)


class CallError(AwsError):
    """A call failed, as opposed to one that we refused to make."""


class AbsentError(CallError):
    """What a call names is not there."""


class LostContactError(AwsError):
    """The work goes on at AWS, but we can no longer see it. Nothing is taken back."""


class Account:
    def __init__(self, region: str | None = None, dry_run: bool = False, variables: Mapping[str, str] = {}) -> None:
        """`variables` are those that this command was given, and so may print."""
        self.dry_run, self._variables = dry_run, variables
        self.is_offline = False  # a dry run that cannot read the account, and so finds nothing
        with translated_errors("Reading your AWS profile"):
            self._session = boto3.Session(region_name=region)
        self.region = self._session.region_name or "REGION"
        self._clients: dict[str, Any] = {}
        if not self._session.region_name:
            with self.offline_if_unreadable():
                raise CallError("No AWS region is set. Add --region, or set AWS_DEFAULT_REGION.")

    @cached_property
    def id(self) -> str:
        return self.find("sts", "get_caller_identity").get("Account", "0" * 12)

    @cached_property
    def partition(self) -> Fields:
        """The "name" and "dnsSuffix" of the part of AWS that has the region, such as China."""
        known = create_loader().load_data("partitions")["partitions"]
        return next((one for one in known if re.match(one["regionRegex"], self.region)), known[0])["outputs"]

    def arn(self, service: str, resource: str) -> str:
        return f"arn:{self.partition['name']}:{service}:{self.region}:{self.id}:{resource}"

    def role_arn(self, role: str, assumed_by: str = "SageMaker") -> str:
        if role.startswith("arn:"):
            return role
        if self.is_offline:
            return f"arn:aws:iam::{self.id}:role/{role}"
        if found := self.find("iam", "get_role", RoleName=role):
            return found["Role"]["Arn"]
        raise AwsError(f"There is no role {role!r}. Give the name or ARN of a role that {assumed_by} may assume.")

    def client(self, service: str) -> Any:
        if service not in self._clients:
            config = _CLIENTS.merge(_OTHERWISE.get(service, Config()))
            self._clients[service] = client = self._session.client(service, config=config)
            for operation in ("DescribeModel", "DescribeEndpointConfig", "DescribeInferenceComponent"):
                client.meta.events.register(f"after-call.sagemaker.{operation}", api.warn_of_newer_fields)
        return self._clients[service]

    @contextmanager
    def offline_if_unreadable(self) -> Iterator[None]:
        """Around a command's first read: if that fails, a dry run goes on as if the account were empty."""
        try:
            yield
        except CallError as error:
            if not self.dry_run:
                raise
            logger.warning("The account cannot be read, so these are the calls for an empty one. %s", error)
            self.is_offline = True

    def call(self, service: str, operation: str, **arguments: Any) -> Fields:
        """Make a call that changes something. A dry run prints it instead."""
        if self.dry_run:
            print(f"{service}.{operation}", json.dumps(self.masked(arguments), indent=2, default=str))
            return {}
        with translated_errors(f"{service}.{operation}"):
            return getattr(self.client(service), operation)(**arguments)

    def masked(self, fields: Any, path: tuple[str, ...] = ()) -> Any:
        """Fields as they may be printed. Variables that this command was not given can hold a secret under any name."""
        if isinstance(fields, dict):
            return {name: self.masked(value, (*path, name)) for name, value in fields.items()}
        if path[-2:-1] != ("Environment",):
            return fields
        is_plain = path[-1].startswith(("SAGEMAKER_", "HF_", "MMS_")) or self._variables.get(path[-1]) == fields
        return fields if is_plain and not _SECRET_NAME.search(path[-1]) else "****"

    def call_on_new(self, service: str, operation: str, **arguments: Any) -> Fields:
        """Make a call that names something just created, which AWS may not see at once."""
        for _ in polls(_CONSISTENCY_ATTEMPTS):
            try:
                return self.call(service, operation, **arguments)
            except AbsentError as error:
                failure = error
        raise failure

    def remove(self, service: str, operation: str, **arguments: Any) -> None:
        """Delete something that may never have been made."""
        with suppress(AbsentError):
            self.call(service, operation, **arguments)

    def find(self, service: str, operation: str, **arguments: Any) -> Fields:
        """Make a call that only reads. It gives {} for what is not there."""
        if not self.is_offline:
            with suppress(AbsentError), translated_errors(f"{service}.{operation}"):
                return getattr(self.client(service), operation)(**arguments)
        return {}

    def find_all(self, service: str, operation: str, key: str, **arguments: Any) -> Iterator[Fields]:
        """The items under `key`, from every page of a listing."""
        if not self.is_offline:
            with suppress(AbsentError), translated_errors(f"{service}.{operation}"):
                for page in self.client(service).get_paginator(operation).paginate(**arguments):
                    yield from page.get(key, [])

    def describe(self, resource: str, name: str) -> Fields:
        """Find one of SageMaker's resources, such as an "EndpointConfig"."""
        return self.find("sagemaker", f"describe_{xform_name(resource)}", **{f"{resource}Name": name})

    def tags_of(self, arn: str) -> dict[str, str]:
        return {tag["Key"]: tag["Value"] for tag in self.find_all("sagemaker", "list_tags", "Tags", ResourceArn=arn)}

    def wait(self, resource: str, name: str, is_stale: Callable[[Fields], bool] = lambda _: False) -> Fields:
        """Describe a resource once it is not changing. Just after a change, a read may be of before it: `is_stale`.

        botocore's waiters would take such a read for the outcome, and stop at the first poll that fails.
        """
        shown, stale_polls = None, 0
        for _ in polls():
            state = patiently(lambda: self.describe(resource, name), name)
            if (status := state.get(f"{resource}Status")) in BUSY:
                if status != shown:
                    print(f"{(shown := status)}; this usually takes some minutes", file=sys.stderr)
            elif not is_stale(state) or (stale_polls := stale_polls + 1) > _MAX_STALE_POLLS:
                break
        return state

    def objects(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The URI and size of each object under an s3:// prefix."""
        bucket, key = split_s3_uri(prefix)
        for entry in self.find_all("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=key):
            yield f"s3://{bucket}/{entry['Key']}", entry["Size"]

    @contextmanager
    def open(self, uri: str) -> Iterator[IO[bytes]]:
        """An object in S3 as a stream, which is empty if there is no such object."""
        body = self.find("s3", "get_object", **s3_object(uri)).get("Body") or io.BytesIO()
        with translated_errors(f"Reading {uri}"), closing(io.BufferedReader(body)) as stream:
            yield stream


def s3_object(uri: str) -> Fields:
    return dict(zip(("Bucket", "Key"), split_s3_uri(uri), strict=True))


def accepted_at(reply: Fields) -> datetime:
    """When AWS took a call, by its own clock, which is that of the logs."""
    date = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("date")
    return parsedate_to_datetime(date) if date else datetime.now(timezone.utc).replace(microsecond=0)


def polls(most: int | None = None) -> Iterator[int]:
    """Count from 0, with a pause before each further number."""
    for number in islice(count(), most):
        time.sleep(POLL_SECONDS if number else 0)
        yield number


def patiently(read: Callable[[], _Result], name: str) -> _Result:
    """Repeat a read of the endpoint or job `name` until it works, since its failure says nothing about the work."""
    for number in polls(MAX_FAILED_POLLS):
        try:
            return read()
        except CallError as error:
            reason = str(error)
            if not number:
                print(f"Trying again: {reason}", file=sys.stderr)
    raise LostContactError(
        f"Gave up watching {name}: {reason}\nIt was left as it is, and may be well. "
        f"See `sagemaker-hf status {name}`, with the same --region."
    )


@contextmanager
def translated_errors(what: str) -> Iterator[None]:
    """Turn boto3's errors into ours."""
    try:
        yield
    except NoCredentialsError:
        raise CallError("There are no AWS credentials. Run `aws configure`, or set AWS_PROFILE.") from None
    except (BotoCoreError, ClientError, boto3.exceptions.Boto3Error) as error:
        if "AccessDenied" in str(error):
            raise CallError(f"{what} failed: {error} docs/endpoints.md lists the permissions.") from None
        details = error.response.get("Error", {}) if isinstance(error, ClientError) else {}
        is_absent = any(_ABSENT.search(details.get(part) or "") for part in ("Code", "Message"))
        raise (AbsentError if is_absent else CallError)(f"{what} failed: {error}") from None
