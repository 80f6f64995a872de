"""`sagemaker-hf`."""

import typer

from sagemaker_hf_inference.cli import check, invoke, serve
from sagemaker_hf_inference.cli.common import without_traceback

app = typer.Typer(
    help="Serve Hugging Face models on a laptop or on Amazon SageMaker.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, invoke.invoke, check.check):
    app.command()(without_traceback(command))


def main() -> None:
    app()
