"""`sagemaker-hf serve`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.errors import StartupError


def serve(
    model: Annotated[str | None, Argument(help=common.MODEL_HELP, show_default=False)] = None,
    host: Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[list[int] | None, Option(help="May be repeated.", show_default="8080")] = None,
    name: Annotated[str | None, Option(help="The model's name in routes.", show_default="model")] = None,
    server: common.Server = None,
    revision: common.Revision = None,
    task: common.Task = None,
    code: common.Code = None,
    reload: Annotated[
        bool | None, Option("--reload", help="Load the script and model again whenever a file in code/ changes.")
    ] = None,
    workers: Annotated[int | None, Option(help="Processes.", show_default="by the CPUs and the memory")] = None,
    batch_size: Annotated[int | None, Option(help="The most requests in a batch.", show_default="32")] = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    samples: common.Samples = None,
    compile_timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="The longest that compiling may take.", show_default="60 under auto"),
    ] = None,
    batch_hooks: common.BatchHooks = None,
    multi_model: Annotated[
        bool | None, Option("--multi-model", help="Start empty, and load models by POST /models.")
    ] = None,
    model_store: Annotated[str | None, Option(metavar="DIR", help="The archives that may be registered.")] = None,
    management_port: Annotated[int | None, Option(help="For TorchServe's management API.", show_default="off")] = None,
    management_host: Annotated[str | None, Option(show_default="127.0.0.1")] = None,
    metrics_port: Annotated[int | None, Option(help="A port with only /metrics.")] = None,
) -> None:
    """Serve a model until stopped. Each flag is also a variable: --precision is SAGEMAKER_HF_PRECISION."""
    flags: dict[str, Any] = locals() | {"port": ",".join(map(str, port or []))}
    del flags["model"]
    import uvloop

    from sagemaker_hf_inference.server import lifecycle

    settings = common.start(sys.stdout, **flags)
    source = model or settings.model_id
    if settings.multi_model:  # the folder is then where relative names are looked for
        source, settings = None, replace(settings, model_store=settings.model_store or model)
    elif not source and not settings.management_port:
        raise StartupError("Name the model to serve: a folder, a model.tar.gz, an s3:// URI or a Hub id.")
    if settings.reload and source and not settings.code and not Path(source).expanduser().is_dir():
        raise StartupError("--reload watches a folder. Serve the model's folder, or name the script's with --code.")
    uvloop.run(lifecycle.serve(source, settings, settings.host or "127.0.0.1"))
