"""Call an endpoint: for `invoke --endpoint`, and with `--test-request` before the old version is given up."""

import logging
import sys
from contextlib import suppress
from pathlib import Path

from botocore.exceptions import ClientError

from sagemaker_hf_inference.aws.account import Account, CallError, patiently, polls, s3_object, translated_errors
from sagemaker_hf_inference.aws.api import given
from sagemaker_hf_inference.aws.monitoring import printable
from sagemaker_hf_inference.aws.options import EndpointOptions, Kind
from sagemaker_hf_inference.aws.version import Version, remove_uploads
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import AwsError, InferenceError
from sagemaker_hf_inference.core.messages import message_in, refusal

logger = logging.getLogger(__name__)

_LOADING_POLLS = 36  # SageMaker gives a model six minutes
_ANSWER_POLLS = 120  # and an asynchronous request fifteen
_MAX_ERROR_BYTES = 4096


class NotReadyError(CallError):
    """A serverless or multi-model endpoint is still loading the model."""


def invoke(account: Account, name: str, body: bytes, content_type: str, accept: str, target_model: str | None) -> bytes:
    request = given(EndpointName=name, TargetModel=target_model, ContentType=content_type, Accept=accept)
    with translated_errors(f"Calling {name}"):
        try:
            return account.client("sagemaker-runtime").invoke_endpoint(**request, Body=body)["Body"].read()
        except ClientError as error:
            if error.response["Error"].get("Code") == "ModelNotReadyException":
                raise NotReadyError(f"{name} is still loading the model. Try again in a minute.") from None
            if "OriginalStatusCode" not in error.response:
                raise
            message = error.response.get("OriginalMessage", "")
            raise refusal(error.response["OriginalStatusCode"], message.encode()) from None


class SmokeTest:
    def __init__(self, version: Version, options: EndpointOptions, kind: Kind) -> None:
        self._account, self._name, self._target_model = version.account, version.owner, options.target_model
        self.file = Path(options.test_request or "").expanduser()
        try:
            self._body = self.file.read_bytes()
        except OSError as error:
            raise AwsError(f"--test-request must be a file with a request's body: {error}.") from None
        if not self._body:
            raise AwsError(f"{self.file} is empty. Put a request's body in it.")
        if kind is Kind.MULTI_MODEL and not options.target_model:
            raise AwsError("On a multi-model endpoint, --test-request needs a --target-model, such as one.tar.gz.")
        if kind is not Kind.MULTI_MODEL and options.target_model:
            raise AwsError("--target-model is only for a multi-model endpoint. Leave it out.")
        self._content_type = media_types.content_type_of_file(self.file, self._body)
        # Where the file must be uploaded first, for an asynchronous endpoint.
        self.uri = version.uri(f"test-requests/{version.name}") if kind is Kind.ASYNC else None

    def run(self) -> str | None:
        """Send the request, and give the reason if it fails."""
        print(f"Sending {self.file} to {self._name}", file=sys.stderr)
        if self._account.dry_run:
            return None
        try:
            return self._through_the_queue(self.uri) if self.uri else self._directly()
        except (InferenceError, CallError) as error:
            return printable(str(error))

    def _directly(self) -> str | None:
        for _ in polls(_LOADING_POLLS):
            with suppress(NotReadyError):
                invoke(self._account, self._name, self._body, self._content_type, media_types.ANY, self._target_model)
                return None
        return "The model did not load in time."

    def _through_the_queue(self, uri: str) -> str | None:
        request = {"EndpointName": self._name, "InputLocation": uri, "ContentType": self._content_type}
        reply = self._account.call("sagemaker-runtime", "invoke_endpoint_async", **request)
        answer, failure = reply["OutputLocation"], reply.get("FailureLocation")
        for _ in polls(_ANSWER_POLLS):
            if place := patiently(lambda: next(filter(self._exists, (answer, failure)), None), self._name):
                break
        else:
            return "No answer came in time."
        reason = None
        if place == failure:
            with self._account.open(place) as body:
                reason = printable(message_in(body.read(_MAX_ERROR_BYTES))) or "SageMaker gave no reason."
        try:
            remove_uploads(self._account, uri)
            self._account.call("s3", "delete_object", **s3_object(place))
        except CallError as error:
            logger.warning("The test request's files stay in S3. %s", error)
        return reason

    def _exists(self, uri: str | None) -> bool:
        return bool(uri and self._account.find("s3", "head_object", **s3_object(uri)))
