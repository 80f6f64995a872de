"""Every call to AWS goes through here, which is what makes a dry run and plain error messages possible."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from sagemaker_hf_inference.errors import AwsError

logger = logging.getLogger(__name__)

POLL_SECONDS = 10
OWNER_TAG = "sagemaker-hf:made-for"  # on all that we make, and so on all that we may remove

_LOG_LINES = 30
_ABSENT = re.compile(r"Could not find|does not exist|Not ?Found|NoSuch|^404", re.IGNORECASE)
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|KEY")


class Account:
    def __init__(self, region: str | None = None, *, dry_run: bool = False) -> None:
        self.dry_run = dry_run
        with explained("Reading your AWS profile"):
            self._session = boto3.Session(region_name=region)
        self.region = self._session.region_name or ("REGION" if dry_run else "")
        if not self.region:
            raise AwsError("No AWS region is set. Add --region, or set AWS_DEFAULT_REGION.")
        self._clients: dict[str, Any] = {}

    def client(self, service: str) -> Any:
        if service not in self._clients:
            self._clients[service] = self._session.client(service)
        return self._clients[service]

    def call(self, service: str, operation: str, **arguments: Any) -> dict[str, Any]:
        """Make a call that changes something. A dry run prints it instead."""
        if self.dry_run:
            print(f"{service}.{operation}", json.dumps(_masked(arguments), indent=2))
            return {}
        with explained(f"{service}.{operation}"):
            return getattr(self.client(service), operation)(**arguments)

    def find(self, service: str, operation: str, **arguments: Any) -> dict[str, Any]:
        """A call that only reads. It gives {} for what is not there, and a dry run finds nothing."""
        if self.dry_run:
            return {}
        with explained(f"{service}.{operation}"):
            try:
                return getattr(self.client(service), operation)(**arguments)
            except ClientError as error:
                if any(_ABSENT.search(str(error.response["Error"].get(part))) for part in ("Code", "Message")):
                    return {}
                raise

    def tags(self, arn: str) -> dict[str, str]:
        return {
            tag["Key"]: tag["Value"] for tag in self.find("sagemaker", "list_tags", ResourceArn=arn).get("Tags", [])
        }

    def role_arn(self, role: str) -> str:
        if role.startswith("arn:"):
            return role
        if self.dry_run:
            return f"arn:aws:iam::ACCOUNT:role/{role}"
        if found := self.find("iam", "get_role", RoleName=role):
            return found["Role"]["Arn"]
        raise AwsError(f"There is no role {role!r}. Give the name or ARN of a role that SageMaker may assume.")

    def wait(self, describe: Callable[[], dict[str, Any]], field: str, busy: tuple[str, ...]) -> dict[str, Any]:
        shown = None
        while (state := describe()).get(field) in busy:
            if state[field] != shown:
                print(f"{(shown := state[field])}; this usually takes some minutes", file=sys.stderr)
            time.sleep(POLL_SECONDS)
        return state

    def last_log_lines(self, group: str, prefix: str = "") -> str:
        which = {"logStreamNamePrefix": prefix} if prefix else {"orderBy": "LastEventTime", "descending": True}
        try:
            streams = self.find("logs", "describe_log_streams", logGroupName=group, **which).get("logStreams", [])
            if not streams:
                return f"CloudWatch has nothing in {group}, so the container never started: check the image and role."
            name = max(streams, key=lambda stream: stream.get("lastEventTimestamp", 0))["logStreamName"]
            events = self.find("logs", "get_log_events", logGroupName=group, logStreamName=name, limit=_LOG_LINES)
        except AwsError as error:
            return f"Its log, {group}, cannot be read. {error}"
        return "\n".join([f"The last lines in {group}:", *(event["message"] for event in events.get("events", []))])


class Undo:
    """Steps that take back what a failed or interrupted command has done, last first."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def add(self, what: str, step: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                step()
            except AwsError as error:
                logger.error("Could not %s; do that yourself, as it may bill. %s", what, error)

        self._stack.callback(attempt)

    def __enter__(self) -> "Undo":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            print("Taking back what was done so far", file=sys.stderr)
            self._stack.close()


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except NoCredentialsError:
        raise AwsError("There are no AWS credentials. Run `aws configure`, or set AWS_PROFILE.") from None
    except (BotoCoreError, ClientError, boto3.exceptions.Boto3Error) as error:
        advice = " docs/deployment.md lists the permissions." if "AccessDenied" in str(error) else ""
        raise AwsError(f"{what} failed: {error}{advice}") from None


def tag_list(name: str, **more: str) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in {OWNER_TAG: name, **more}.items()]


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: "****" if key.isupper() and _SECRET_NAME.search(key) else _masked(one) for key, one in value.items()
        }
    return value
