"""`sagemaker-hf build`, `deploy`, `delete`, `status` and `logs`."""

import sys
from dataclasses import fields
from typing import Annotated, Any

from typer import Argument, Option

from sagemaker_hf_inference.aws.options import EndpointOptions, Options
from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import warn_of_unknown_variables

_Name = Annotated[str, Argument(help="Of an endpoint or a batch job.")]
_FOR_A_BUILD = ("base_image", "build_role", "bucket", "tags", "region", "dry_run")


@common.with_flags(one for one in fields(Options) if one.name in _FOR_A_BUILD)
def build(
    instance_type: Annotated[str | None, Option("--for", help="An instance type.", show_default="any x86 CPU")] = None,
    tensorflow: Annotated[bool, Option("--tensorflow", help="With TensorFlow in place of torch.")] = False,
    local: Annotated[bool, Option("--local", help="Build with this machine's Docker, not in CodeBuild.")] = False,
    **flags: Any,
) -> None:
    """Build this release's image in your AWS account, unless it is there already, and print its URI.

    It needs no Docker. `deploy` and a batch `transform` do this themselves when they are given no --image.
    """
    from sagemaker_hf_inference.aws.account import Account
    from sagemaker_hf_inference.aws.images.image import Image
    from sagemaker_hf_inference.aws.instances import Instance

    common.start()
    options = Options(name="image", engine="tensorflow" if tensorflow else None, **as_options(flags))
    if local and (options.build_role or options.bucket):
        raise StartupError("--build-role and --bucket are for CodeBuild. Leave them out, or --local.")
    if instance_type is not None and not instance_type.startswith("ml."):
        raise StartupError(f"--for is {instance_type!r}, but must be an instance type, such as ml.g5.xlarge.")
    account = Account(options.region, options.dry_run)
    with account.offline_if_unreadable():
        _ = account.id
    image = Image.needed_by(account, options, Instance(instance_type or ""))
    if not image.build_if_missing(local=local):
        print("This image is in the registry already.", file=sys.stderr)
    elif options.dry_run:
        print("Nothing was done. To build, leave out --dry-run.", file=sys.stderr)
    print(image.uri)


@common.with_flags(fields(EndpointOptions))
def deploy(
    name: Annotated[str, Option(help="Of the endpoint. One that exists is updated in place.")],
    model: Annotated[str | None, Argument(help=f"{common.MODEL_HELP} An update without it keeps the model.")] = None,
    **flags: Any,
) -> None:
    """Upload a model, create or update its SageMaker endpoint, and wait for it. A failure is taken back.

    A new endpoint needs MODEL, --role, and --instance-type or --serverless, and gets the defaults shown.

    An update needs only --name. It keeps all that you leave out, and prints what it changes; --unset removes.
    With nothing else to change, it moves an endpoint from AWS's toolkit to this server.
    """
    from sagemaker_hf_inference.aws.endpoints import rollout

    common.start()
    rollout.deploy(model, name=name, **as_options(flags))
    if flags["dry_run"]:
        print("Nothing was done. To deploy, leave out --dry-run.", file=sys.stderr)


def as_options(flags: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in flags.items() if value is not None}
    for name, flag in {"env": "--env", "tags": "--tag"}.items():
        if any("=" not in pair[1:] for pair in options.get(name, ())):
            raise StartupError(f"Each {flag} must have the form NAME=VALUE.")
        options[name] = dict(pair.split("=", 1) for pair in options.get(name, ()))
    warn_of_unknown_variables(options["env"])
    return options


def delete(
    name: Annotated[str, Argument(help="Of the endpoint.")],
    component: common.Component = None,
    region: common.Region = None,
) -> None:
    """Delete an endpoint or a component that `deploy` made, with all else that it made for it."""
    from sagemaker_hf_inference.aws.endpoints import rollout

    common.start()
    rollout.delete(name, component=component, region=region)
    print(f"Deleted {component}. {name} bills until it is deleted too." if component else f"Deleted {name}.")


def status(name: _Name, component: common.Component = None, region: common.Region = None) -> None:
    """Show the state, settings and price of a SageMaker endpoint or batch job. Exits with 1 if it has failed."""
    from sagemaker_hf_inference.aws import monitoring
    from sagemaker_hf_inference.aws.account import Account

    common.start()
    facts, has_failed = monitoring.status(Account(region), name, component)
    rows = [(title, value) for title, value in facts if value]
    width = max(len(title) for title, _ in rows)
    print(*(f"{title:{width}}  {value}" for title, value in rows), sep="\n")
    if has_failed:
        sys.exit(1)


def logs(
    name: _Name,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing new lines until stopped.")] = False,
    since: Annotated[float | None, Option(min=1, help="Minutes back.", show_default="60; all of a job")] = None,
    component: common.Component = None,
    region: common.Region = None,
) -> None:
    """Print the containers' log of a SageMaker endpoint or batch job, from CloudWatch."""
    from sagemaker_hf_inference.aws import monitoring
    from sagemaker_hf_inference.aws.account import Account

    common.start()
    line = None
    for line in monitoring.log_lines(Account(region), name, component, since, follow=follow):
        print(line, flush=True)
    if line is None:
        print(f"{name} logged nothing in that time. Look further back with --since.", file=sys.stderr)
