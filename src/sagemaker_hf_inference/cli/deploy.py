"""`sagemaker-hf deploy` and `delete`."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

from sagemaker_hf_inference.cli import aws_flags, common

_KIND, _UPDATE = "Kind of endpoint", "Updates and roll-outs"


def deploy(
    name: Annotated[str, Option(help="Of the endpoint. One that exists is updated in place.")],
    model: Annotated[
        str | None, Argument(help=f"{common.MODEL_HELP} An update without it keeps the model.", show_default=False)
    ] = None,
    role: Annotated[str | None, aws_flags.ROLE] = None,
    image: Annotated[str | None, aws_flags.IMAGE] = None,
    instance_type: aws_flags.InstanceType = None,
    min_instances: Annotated[
        int | None, Option(help="0 needs --async.", show_default="1", rich_help_panel=_KIND)
    ] = None,
    max_instances: Annotated[int | None, Option(help="Scale with the load up to this.", rich_help_panel=_KIND)] = None,
    scaling_target: Annotated[
        float | None,
        Option(help="Requests in progress on each instance.", show_default="8", rich_help_panel=_KIND),
    ] = None,
    volume_size: Annotated[
        int | None, Option(metavar="GB", help="Of each instance's disk.", rich_help_panel=_KIND)
    ] = None,
    startup_timeout: Annotated[
        int | None,
        Option(
            metavar="SECONDS",
            help="For the container to load.",
            show_default="1200",
            rich_help_panel=_KIND,
        ),
    ] = None,
    download_timeout: Annotated[
        int | None, Option(metavar="SECONDS", help="For the model to come from S3.", rich_help_panel=_KIND)
    ] = None,
    ami_version: aws_flags.AmiVersion = None,
    serverless: Annotated[bool | None, Option("--serverless", rich_help_panel=_KIND)] = None,
    memory: Annotated[int | None, Option(help="MB, if serverless.", show_default="4096", rich_help_panel=_KIND)] = None,
    max_concurrency: Annotated[
        int | None, Option(min=1, max=200, help="If serverless.", show_default="10", rich_help_panel=_KIND)
    ] = None,
    asynchronous: Annotated[
        bool | None, Option("--async", help="Queue requests; answer to S3.", rich_help_panel=_KIND)
    ] = None,
    async_output: Annotated[
        str | None, Option(help="The s3:// prefix for those answers.", rich_help_panel=_KIND)
    ] = None,
    multi_model: Annotated[
        bool | None, Option("--multi-model", help="MODEL holds many models.", rich_help_panel=_KIND)
    ] = None,
    code: common.Code = None,
    revision: common.Revision = None,
    task: common.Task = None,
    server: aws_flags.Server = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    env: aws_flags.Env = None,
    subnets: aws_flags.Subnets = None,
    security_groups: aws_flags.SecurityGroups = None,
    network_isolation: aws_flags.NetworkIsolation = False,
    kms_key: aws_flags.KmsKey = None,
    tags: aws_flags.Tags = None,
    capture: aws_flags.Capture = None,
    override: aws_flags.Override = None,
    unset: Annotated[
        list[str] | None,
        Option(
            metavar="SETTING",
            help="Remove this: code, task, async, vpc, env:NAME, tag:KEY and so on. May be repeated.",
            rich_help_panel=_UPDATE,
        ),
    ] = None,
    canary: Annotated[
        int | None,
        Option(metavar="PERCENT", help="Try an update on this share of the instances first.", rich_help_panel=_UPDATE),
    ] = None,
    alarms: Annotated[
        list[str] | None,
        Option(
            "--alarm",
            metavar="NAME",
            help="Roll an update back if this CloudWatch alarm fires. May be repeated.",
            rich_help_panel=_UPDATE,
        ),
    ] = None,
    create_alarms: Annotated[
        bool, Option("--create-alarms", help="Make alarms for errors and latency.", rich_help_panel=_UPDATE)
    ] = False,
    alarm_latency: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="The mean at which that alarm fires.",
            show_default="10; 600 if --async",
            rich_help_panel=_UPDATE,
        ),
    ] = None,
    test_request: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Send this to the new version, and roll back if it fails.", rich_help_panel=_UPDATE
        ),
    ] = None,
    target_model: Annotated[
        str | None, Option(help="For that request, with --multi-model.", rich_help_panel=_UPDATE)
    ] = None,
    bucket: aws_flags.Bucket = None,
    region: aws_flags.Region = None,
    dry_run: aws_flags.DryRun = False,
) -> None:
    """Upload a model, create or update its SageMaker endpoint, and wait for it. A failure is taken back.

    A new endpoint needs MODEL, --role, --image, and --instance-type or --serverless, and gets the defaults shown.

    An update needs only --name. It keeps all that you leave out, and prints what it changes; --unset removes.
    """
    arguments: dict[str, Any] = dict(locals())
    from sagemaker_hf_inference.aws.endpoints.deploy import deploy as deploy_endpoint

    common.start(sys.stderr, quiet=True)
    arguments |= {"env": aws_flags.variables(env), "tags": aws_flags.pairs("--tag", tags)}
    deploy_endpoint(**arguments)
    if dry_run:
        print("Nothing was done. To deploy, leave out --dry-run.", file=sys.stderr)


def delete(name: Annotated[str, Argument(help="Of the endpoint.")], region: aws_flags.Region = None) -> None:
    """Delete an endpoint that `deploy` made, with all else that it made for it."""
    from sagemaker_hf_inference.aws.endpoints.delete import delete as delete_endpoint

    common.start(sys.stderr, quiet=True)
    delete_endpoint(name, region=region)
    print(f"Deleted {name}.")
