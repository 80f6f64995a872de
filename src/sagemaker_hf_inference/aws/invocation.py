"""Call an endpoint."""

from botocore.exceptions import ClientError

from sagemaker_hf_inference.aws.account import Account, explained
from sagemaker_hf_inference.messages import refusal


def invoke(
    name: str, body: bytes, content_type: str, accept: str, target_model: str | None, region: str | None
) -> bytes:
    which = {"EndpointName": name} | ({"TargetModel": target_model} if target_model else {})
    with explained(f"Calling {name}"):
        client = Account(region).client("sagemaker-runtime")
        try:
            return client.invoke_endpoint(**which, Body=body, ContentType=content_type, Accept=accept)["Body"].read()
        except ClientError as error:
            if "OriginalStatusCode" not in error.response:
                raise
            raise refusal(
                error.response["OriginalStatusCode"], error.response.get("OriginalMessage", "").encode()
            ) from None
