"""`sagemaker-hf deploy` and `delete`."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

from sagemaker_hf_inference.cli import aws_flags, common

_KIND = "Kind of endpoint"


def deploy(
    model: common.Model,
    name: Annotated[str, Option(help="Of the endpoint. One that exists is updated in place.")],
    role: Annotated[str, aws_flags.ROLE],
    image: Annotated[str, aws_flags.IMAGE],
    instance_type: aws_flags.InstanceType = None,
    min_instances: Annotated[int | None, Option(show_default="1, or as it is", rich_help_panel=_KIND)] = None,
    max_instances: Annotated[int | None, Option(help="Scale with the load up to this.", rich_help_panel=_KIND)] = None,
    serverless: Annotated[bool, Option("--serverless", rich_help_panel=_KIND)] = False,
    memory: Annotated[int, Option(help="MB, if serverless.", rich_help_panel=_KIND)] = 4096,
    max_concurrency: Annotated[int, Option(min=1, max=200, help="If serverless.", rich_help_panel=_KIND)] = 10,
    asynchronous: Annotated[
        bool, Option("--async", help="Queue requests; answer to S3.", rich_help_panel=_KIND)
    ] = False,
    async_output: Annotated[
        str | None, Option(help="The s3:// prefix for those answers.", rich_help_panel=_KIND)
    ] = None,
    multi_model: Annotated[
        bool, Option("--multi-model", help="MODEL holds many models.", rich_help_panel=_KIND)
    ] = False,
    code: common.Code = None,
    task: common.Task = None,
    server: common.Server = None,
    precision: common.Precision = None,
    env: aws_flags.Env = None,
    bucket: aws_flags.Bucket = None,
    region: aws_flags.Region = None,
    dry_run: aws_flags.DryRun = False,
) -> None:
    """Upload a model, create or update its SageMaker endpoint, and wait for it. A failure is taken back."""
    arguments: dict[str, Any] = locals() | {"env": aws_flags.variables(env)}
    from sagemaker_hf_inference.aws import endpoints

    common.start(sys.stderr, quiet=True)
    endpoints.deploy(**arguments)
    if dry_run:
        print("Nothing was done. To deploy, leave out --dry-run.", file=sys.stderr)
        return
    call = (
        "boto3's invoke_endpoint_async"
        if asynchronous or async_output
        else f"`sagemaker-hf invoke --endpoint {name} TEXT`"
    )
    print(f"{name} is in service. Call it with {call}. It bills until `sagemaker-hf delete {name}`.")


def delete(name: Annotated[str, Argument(help="Of the endpoint.")], region: aws_flags.Region = None) -> None:
    """Delete an endpoint that `deploy` made, with all else that it made for it."""
    from sagemaker_hf_inference.aws import endpoints

    common.start(sys.stderr, quiet=True)
    endpoints.delete(name, region=region)
    print(f"Deleted {name}.")
