"""`sagemaker-hf`."""

from typing import Annotated

import typer

from sagemaker_hf_inference.cli.call import bench, invoke
from sagemaker_hf_inference.cli.common import without_traceback
from sagemaker_hf_inference.cli.prepare import check, optimize, package
from sagemaker_hf_inference.cli.sagemaker import delete, deploy, logs, status, transform
from sagemaker_hf_inference.cli.serve import serve
from sagemaker_hf_inference.core.version import DISTRIBUTION, own_version

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve, invoke, check, optimize, package, deploy, transform, status, logs, delete, bench):
    app.command()(without_traceback(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(DISTRIBUTION, own_version())
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve Hugging Face models on a laptop or on Amazon SageMaker."""


def main() -> None:
    app()
