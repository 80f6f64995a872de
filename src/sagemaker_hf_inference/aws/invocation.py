"""Call an endpoint."""

from botocore.exceptions import ClientError

from sagemaker_hf_inference.aws.account import Account, CallError, translated_errors
from sagemaker_hf_inference.core.messages import refusal


class NotReadyError(CallError):
    """A serverless or multi-model endpoint is still loading the model."""


def invoke(account: Account, name: str, body: bytes, content_type: str, accept: str, target_model: str | None) -> bytes:
    which = {"EndpointName": name} | ({"TargetModel": target_model} if target_model else {})
    with translated_errors(f"Calling {name}"):
        client = account.client("sagemaker-runtime")
        try:
            return client.invoke_endpoint(**which, Body=body, ContentType=content_type, Accept=accept)["Body"].read()
        except ClientError as error:
            if error.response["Error"].get("Code") == "ModelNotReadyException":
                raise NotReadyError(f"{name} is still loading the model. Try again in a minute.") from None
            if "OriginalStatusCode" not in error.response:
                raise
            message = error.response.get("OriginalMessage", "")
            raise refusal(error.response["OriginalStatusCode"], message.encode()) from None
