"""`sagemaker-hf`."""

from collections.abc import Callable
from typing import Annotated

import typer

from sagemaker_hf_inference.cli import bench, check, deploy, invoke, optimize, package, serve, status, transform
from sagemaker_hf_inference.cli.common import without_traceback
from sagemaker_hf_inference.core.version import own_version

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


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"sagemaker-hf-inference {own_version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The options that stand before a command."""


def main() -> None:
    app()
