"""`sagemaker-hf serve`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.core.errors import StartupError

_MODELS_HELP = f"{common.MODEL_HELP} For several, write each as NAME=MODEL, or as NAME=MODEL,task=TASK,precision=int8."


def serve(
    sources: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help=_MODELS_HELP, show_default=False)] = None,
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
    prefix_cache: Annotated[
        bool | None,
        Option(
            "--prefix-cache/--no-prefix-cache",
            help="Reuse what prompts have in common. Only for callers who trust each other.",
            show_default="off",
        ),
    ] = None,
    models: Annotated[str | None, Option(metavar="FILE", help="Serve the models that this YAML file lists.")] = None,
    multi_model: Annotated[
        bool | None, Option("--multi-model", help="Start empty, and load models by POST /models.")
    ] = None,
    model_store: Annotated[
        str | None, Option(metavar="DIR", help="The only folder that callers may load from.")
    ] = None,
    management_port: Annotated[int | None, Option(help="For TorchServe's management API.", show_default="off")] = None,
    management_host: Annotated[str | None, Option(show_default="127.0.0.1")] = None,
    metrics_port: Annotated[int | None, Option(help="A port with only /metrics.")] = None,
    allow_origins: Annotated[
        str | None, Option(metavar="ORIGIN,...", help="Web pages that may call the server.", show_default="none")
    ] = None,
    allow_hosts: Annotated[
        str | None,
        Option(metavar="NAME,...", help="The server's public names, which a proxy passes on.", show_default="none"),
    ] = None,
) -> None:
    """Serve one model or several until stopped. Each flag is also a variable: --precision is SAGEMAKER_HF_PRECISION."""
    flags: dict[str, Any] = locals() | {"port": ",".join(map(str, port or []))}
    del flags["sources"]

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
