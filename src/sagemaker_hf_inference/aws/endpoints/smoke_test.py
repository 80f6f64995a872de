"""`--test-request`: call a new version before the old one is given up."""

import logging
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws import invocation, polling, uploads
from sagemaker_hf_inference.aws.account import Account, CallError, pause, translated_errors
from sagemaker_hf_inference.aws.container_logs import printable
from sagemaker_hf_inference.aws.endpoints.options import Hosting, Safeguards
from sagemaker_hf_inference.aws.fields import Fields
from sagemaker_hf_inference.aws.undo import Undo
from sagemaker_hf_inference.aws.versions import Version
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.core.errors import AwsError, InferenceError
from sagemaker_hf_inference.core.messages import message_in
from sagemaker_hf_inference.models.source import split_s3_uri

logger = logging.getLogger(__name__)

_LOADING_POLLS = 36  # SageMaker gives a model six minutes
_ANSWER_POLLS = 120  # and an asynchronous request fifteen
_MAX_ERROR_BYTES = 4096


@dataclass(frozen=True)
class SmokeTest:
    version: Version
    file: Path
    body: bytes
    target_model: str | None
    uri: str | None  # of the body, for an asynchronous endpoint

    @classmethod
    def plan(cls, version: Version, safeguards: Safeguards, hosting: Hosting) -> "SmokeTest | None":
        if not safeguards.test_request:
            return None
        file = Path(safeguards.test_request).expanduser()
        try:
            body = file.read_bytes()
        except OSError as error:
            raise AwsError(f"--test-request must be a file with a request's body: {error}.") from None
        if not body:
            raise AwsError(f"{file} is empty. Put a request's body in it.")
        if hosting.multi_model and not safeguards.target_model:
            raise AwsError("On a multi-model endpoint, --test-request needs a --target-model, such as one.tar.gz.")
        if safeguards.target_model and not hosting.multi_model:
            raise AwsError("--target-model is only for a multi-model endpoint. Leave it out.")
        key = f"sagemaker-hf/{version.owner}/test-requests/{version.name}"
        uri = version.bucket.uri(key) if hosting.asynchronous else None
        return cls(version, file, body, safeguards.target_model, uri)

    def prepare(self, undo: Undo, kms_key: str | None) -> None:
        if self.uri:
            self.version.bucket.upload(undo, self.file, self.uri, kms_key)

    def run(self) -> str | None:
        """Send the request, and give the reason if it fails."""
        print(f"Sending {self.file} to {self.version.owner}", file=sys.stderr)
        if self.version.account.dry_run:
            return None
        content_type = content_type_of_file(self.file, self.body)
        try:
            return self._through_the_queue(self.uri, content_type) if self.uri else self._directly(content_type)
        except (InferenceError, CallError) as error:
            return printable(str(error))

    def _directly(self, content_type: str) -> str | None:
        account, name = self.version.account, self.version.owner
        for _ in range(_LOADING_POLLS):
            with suppress(invocation.NotReadyError):
                invocation.invoke(account, name, self.body, content_type, media_types.ANY, self.target_model)
                return None
            pause()
        return "The model did not load in time."

    def _through_the_queue(self, uri: str, content_type: str) -> str | None:
        account, name = self.version.account, self.version.owner
        places = account.call(
            "sagemaker-runtime", "invoke_endpoint_async", EndpointName=name, InputLocation=uri, ContentType=content_type
        )
        for _ in range(_ANSWER_POLLS):
            if outcome := polling.with_retries(partial(_outcome, account, places), name):
                place, failure = outcome
                try:
                    uploads.remove(account, uri)
                    account.call("s3", "delete_object", **_object(place))
                except CallError as error:
                    logger.warning("The test request's files stay in S3. %s", error)
                return failure
            pause()
        return "No answer came in time."


def _outcome(account: Account, places: Fields) -> tuple[str, str | None] | None:
    """Once there is a result: where it lies, and the reason if it is a failure."""
    if account.find("s3", "head_object", **_object(places["OutputLocation"])):
        return places["OutputLocation"], None
    place = places.get("FailureLocation")
    if place and (found := account.find("s3", "get_object", **_object(place))):
        with translated_errors(f"Reading {place}"), closing(found["Body"]) as body:
            return place, printable(message_in(body.read(_MAX_ERROR_BYTES))) or "SageMaker gave no reason."
    return None


def _object(uri: str) -> Fields:
    return dict(zip(("Bucket", "Key"), split_s3_uri(uri), strict=True))
