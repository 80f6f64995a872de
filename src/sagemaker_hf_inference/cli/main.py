"""`sagemaker-hf`, and its main command, `serve`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.cli.bench import bench
from sagemaker_hf_inference.cli.call import invoke
from sagemaker_hf_inference.cli.compare import compare
from sagemaker_hf_inference.cli.prepare import check, optimize, package
from sagemaker_hf_inference.cli.sagemaker import build, delete, deploy, logs, status
from sagemaker_hf_inference.cli.transform import Command, transform
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.libraries import DISTRIBUTION, importing, own_version
from sagemaker_hf_inference.core.settings import FIELDS

_MODELS_HELP = f"{common.MODEL_HELP} For several, write each as NAME=MODEL, or as NAME=MODEL,task=TASK,precision=int8."


@common.with_settings(*(name for name in FIELDS if name != "csv_column"))
def serve(
    sources: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help=_MODELS_HELP, show_default=False)] = None,
    **flags: Any,
) -> None:
    """Serve one model or several until stopped. Each flag is also a variable: --precision is SAGEMAKER_HF_PRECISION."""
    with importing():
        import uvloop

        from sagemaker_hf_inference.server import lifecycle
        from sagemaker_hf_inference.server.models.specs import specs_for

    settings, sources = common.start(sys.stdout, **flags), sources or []
    if settings.multi_model and sources:
        if len(sources) > 1 or not Path(sources[0]).expanduser().is_dir():
            raise StartupError(
                "--multi-model takes one folder, to load models from. List those to start with in --models."
            )
        settings, sources = replace(settings, model_store=settings.model_store or sources[0]), []
    elif settings.model_id and not (sources or settings.models or settings.multi_model):
        sources = [settings.model_id]
    specs = specs_for(sources, settings)
    if not (specs or settings.multi_model or settings.management_port):
        raise StartupError("Name the model to serve: a folder, a model.tar.gz, an s3:// URI or a Hub id.")
    has_folder = any(one.settings.code or Path(one.source).expanduser().is_dir() for one in specs)
    if settings.reload and specs and not has_folder:
        raise StartupError("--reload watches a folder. Serve the model's folder, or name the script's with --code.")
    uvloop.run(lifecycle.serve(specs, settings, settings.host or "127.0.0.1"))


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    serve,
    invoke,
    check,
    optimize,
    package,
    build,
    deploy,
    transform,
    status,
    logs,
    delete,
    bench,
    compare,
):
    app.command(cls=Command if command is transform else None)(common.without_traceback(command))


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
