"""`sagemaker-hf`."""

from collections.abc import Callable

import typer

from sagemaker_hf_inference.cli import bench, check, deploy, invoke, optimize, package, serve, status, transform
from sagemaker_hf_inference.cli.common import without_traceback

app = typer.Typer(
    help="Serve Hugging Face models on a laptop or on Amazon SageMaker.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: list[Callable[..., None]] = [
    serve.serve,
    invoke.invoke,
    check.check,
    optimize.optimize,
    package.package,
    deploy.deploy,
    transform.transform,
    status.status,
    status.logs,
    deploy.delete,
    bench.bench,
]
for command in _COMMANDS:
    app.command()(without_traceback(command))


def main() -> None:
    app()
