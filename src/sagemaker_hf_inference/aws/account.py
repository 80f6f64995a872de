"""Make calls to AWS. All go through here, which is what makes a dry run and plain error messages possible."""

import json
import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from sagemaker_hf_inference.aws import api, variables
from sagemaker_hf_inference.aws.fields import Fields
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

POLL_SECONDS = 10

_CONSISTENCY_RETRIES = 6
_CLIENTS = Config(connect_timeout=10, read_timeout=70)  # SageMaker gives a model 60 s to answer
_ABSENT = re.compile(r"Could not find|does not exist|Not ?Found|NoSuch|^404", re.IGNORECASE)


class CallError(AwsError):
    """A call failed, as opposed to one that we refused to make."""


class AbsentError(CallError):
    """What a call names is not there."""


class Account:
    def __init__(self, region: str | None = None, *, dry_run: bool = False) -> None:
        self.dry_run = dry_run
        self.is_offline = False  # a dry run that cannot read the account, and so finds nothing
        self.given_variables: Mapping[str, str] = {}  # whose values may be printed
        with translated_errors("Reading your AWS profile"):
            self._session = boto3.Session(region_name=region)
        self.region = self._session.region_name or "REGION"
        self._clients: dict[str, Any] = {}
        if not self._session.region_name:
            with self.offline_if_unreadable():
                raise CallError("No AWS region is set. Add --region, or set AWS_DEFAULT_REGION.")

    def client(self, service: str) -> Any:
        if service not in self._clients:
            self._clients[service] = client = self._session.client(service, config=_CLIENTS)
            for operation in ("DescribeModel", "DescribeEndpointConfig"):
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
            shown = variables.masked(arguments, self.given_variables)
            print(f"{service}.{operation}", json.dumps(shown, indent=2, default=str))
            return {}
        with translated_errors(f"{service}.{operation}"):
            return getattr(self.client(service), operation)(**arguments)

    def call_on_new(self, service: str, operation: str, **arguments: Any) -> Fields:
        """Make a call that names something just created, which AWS may not see at once."""
        for _ in range(_CONSISTENCY_RETRIES):
            with suppress(AbsentError):
                return self.call(service, operation, **arguments)
            pause()
        return self.call(service, operation, **arguments)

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

    def role_arn(self, role: str) -> str:
        if role.startswith("arn:"):
            return role
        if self.is_offline:
            return f"arn:aws:iam::{'0' * 12}:role/{role}"
        if found := self.find("iam", "get_role", RoleName=role):
            return found["Role"]["Arn"]
        raise AwsError(f"There is no role {role!r}. Give the name or ARN of a role that SageMaker may assume.")


def pause() -> None:
    time.sleep(POLL_SECONDS)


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
