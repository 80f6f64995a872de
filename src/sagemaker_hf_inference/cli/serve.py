"""`sagemaker-hf serve`."""

import sys
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.errors import StartupError


def serve(
    model: Annotated[str | None, Argument(help=common.MODEL_HELP, show_default=False)] = None,
    host: Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(show_default="8080")] = None,
    server: common.Server = None,
    task: common.Task = None,
    code: common.Code = None,
    workers: Annotated[int | None, Option(help="Processes.", show_default="by the CPUs and the memory")] = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    samples: common.Samples = None,
    multi_model: Annotated[
        bool | None, Option("--multi-model", help="Start empty, and load models by POST /models.")
    ] = None,
) -> None:
    """Serve a model until stopped. Each flag is also a variable: --precision is SAGEMAKER_HF_PRECISION."""
    flags = {name: value for name, value in locals().items() if name != "model"}
    import uvloop

    from sagemaker_hf_inference.server import lifecycle

    settings = common.start(sys.stdout, **flags)
    source = model or settings.model_id
    if settings.multi_model:  # the folder is then where relative names are looked for
        source, settings = None, replace(settings, model_store=settings.model_store or model)
    elif not source:
        raise StartupError("Name the model to serve: a folder, a model.tar.gz, an s3:// URI or a Hub id.")
    uvloop.run(lifecycle.serve(source, settings, settings.host or "127.0.0.1"))
