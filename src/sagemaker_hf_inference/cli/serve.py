"""`sagemaker-hf serve`."""

import sys
from typing import Annotated

from typer import Option

from sagemaker_hf_inference.cli import common


def serve(
    model: common.Model,
    host: Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(show_default="8080")] = None,
    server: common.Server = None,
    task: common.Task = None,
    code: common.Code = None,
    workers: Annotated[int | None, Option(help="Processes.", show_default="by the CPUs and the memory")] = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    samples: common.Samples = None,
) -> None:
    """Serve a model until stopped. Each flag is also a variable: --precision is SAGEMAKER_HF_PRECISION."""
    import uvloop

    from sagemaker_hf_inference.server import lifecycle

    settings = common.start(
        sys.stdout,
        host=host,
        port=port,
        server=server,
        task=task,
        code=code,
        workers=workers,
        engine=engine,
        precision=precision,
        samples=samples,
    )
    uvloop.run(lifecycle.serve(model, settings, settings.host or "127.0.0.1"))
