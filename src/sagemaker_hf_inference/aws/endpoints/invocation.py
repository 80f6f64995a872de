"""Call an endpoint: for `invoke`, `bench` and `compare`, and with `--test-request` before the old version goes."""

import logging
import re
import sys
from contextlib import suppress
from pathlib import Path

from botocore.exceptions import ClientError

from sagemaker_hf_inference.aws.account import Account, CallError, patiently, polls, s3_object, translated_errors
from sagemaker_hf_inference.aws.api import VARIANT, given
from sagemaker_hf_inference.aws.endpoints import components
from sagemaker_hf_inference.aws.options import EndpointOptions, Kind
from sagemaker_hf_inference.aws.prices import Price
from sagemaker_hf_inference.aws.version import Version, remove_uploads
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.text import printable
from sagemaker_hf_inference.core.errors import AwsError, InferenceError
from sagemaker_hf_inference.core.messages import message_in, refusal

logger = logging.getLogger(__name__)

_LOADING_POLLS = 36  # SageMaker gives a model six minutes
_ANSWER_POLLS = 120  # and an asynchronous request fifteen
_MAX_ERROR_BYTES = 4096
_NEEDS_COMPONENT = re.compile(r"inference ?component", re.IGNORECASE)


class NotReadyError(CallError):
    """The model is still loading, or has scaled to zero."""


class Endpoint:
    """A deployed endpoint, to send requests to. Threads may share it."""

    def __init__(self, account: Account, name: str, component: str | None, target_model: str | None) -> None:
        self.account, self.name, self._component, self._target_model = account, name, component, target_model
        with translated_errors(f"Calling {name}"):
            self._client = account.client("sagemaker-runtime")

    def send(self, body: bytes, content_type: str, accept: str, attributes: str | None = None) -> tuple[int, bytes]:
        """The container's status and answer. Raises CallError where the request did not get that far."""
        component = self._component
        where = given(EndpointName=self.name, InferenceComponentName=component, TargetModel=self._target_model)
        with translated_errors(f"Calling {self.name}"):
            try:
                reply = self._client.invoke_endpoint(
                    **where, **given(ContentType=content_type, Accept=accept, CustomAttributes=attributes), Body=body
                )
                return 200, reply["Body"].read()
            except ClientError as error:
                details = error.response["Error"]
                if "OriginalStatusCode" in error.response:
                    return error.response["OriginalStatusCode"], error.response.get("OriginalMessage", "").encode()
                if details.get("Code") == "ModelNotReadyException":
                    raise NotReadyError(f"{self.name} is still loading the model. Try again in a minute.") from None
                if "no capacity" in details.get("Message", ""):
                    raise NotReadyError(
                        f"{component or self.name} has no copy running. If it scales to zero, this request has woken "
                        "it. Try again in about ten minutes."
                    ) from None
                if component or not _NEEDS_COMPONENT.search(details.get("Message", "")):
                    raise
        if not (only := components.the_only_one(self.account, self.name)):
            raise CallError(f"{self.name} has no inference component yet. Add one with `sagemaker-hf deploy`.")
        self._component = only.name
        return self.send(body, content_type, accept, attributes)

    def price(self) -> tuple[Price, int]:
        """With the number of instances that run now. Raises CallError if either cannot be read."""
        endpoint = self.account.describe("Endpoint", self.name)
        config = endpoint and self.account.describe("EndpointConfig", endpoint["EndpointConfigName"])
        if len(config.get(VARIANT, [])) != 1:
            raise CallError(f"{self.name} does not have exactly one variant.")
        return Price.of(self.account, config[VARIANT][0]), endpoint[VARIANT][0].get("CurrentInstanceCount", 0)

    def invoke(self, body: bytes, content_type: str, accept: str) -> bytes:
        status, answer = self.send(body, content_type, accept)
        if status != 200:
            raise refusal(status, answer)
        return answer


class SmokeTest:
    def __init__(self, version: Version, options: EndpointOptions, kind: Kind, component: str | None) -> None:
        self._account, self._name = version.account, version.owner
        self._component, self._target_model = component, options.target_model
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
        endpoint = Endpoint(self._account, self._name, self._component, self._target_model)
        for _ in polls(_LOADING_POLLS):
            with suppress(NotReadyError):
                endpoint.invoke(self._body, self._content_type, media_types.ANY)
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
