"""`sagemaker-hf status` and `logs`."""

import sys
from typing import Annotated

from typer import Argument, Option

from sagemaker_hf_inference.cli import aws_flags, common

Name = Annotated[str, Argument(help="Of an endpoint or a batch job.")]


def status(name: Name, region: aws_flags.Region = None) -> None:
    """Show the state and settings of a SageMaker endpoint or batch job. Exits with 1 if it has failed."""
    from sagemaker_hf_inference.aws.account import Account
    from sagemaker_hf_inference.aws.status import read

    common.start(sys.stderr, quiet=True)
    found = read(Account(region), name)
    width = max(len(title) for title, _ in found.facts)
    for title, value in found.facts:
        print(f"{title:{width}}  {value}")
    if found.has_failed:
        sys.exit(1)


def logs(
    name: Name,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing new lines until stopped.")] = False,
    since: Annotated[
        float | None, Option(metavar="MINUTES", min=1, help="How far back to start.", show_default="60; all of a job")
    ] = None,
    region: aws_flags.Region = None,
) -> None:
    """Print the containers' log of a SageMaker endpoint or batch job, from CloudWatch."""
    from sagemaker_hf_inference.aws.account import Account
    from sagemaker_hf_inference.aws.container_logs import lines

    common.start(sys.stderr, quiet=True)
    is_empty = True
    for line in lines(Account(region), name, since, follow=follow):
        print(line, flush=True)
        is_empty = False
    if is_empty:
        print(f"{name} logged nothing in that time. Look further back with --since.", file=sys.stderr)
