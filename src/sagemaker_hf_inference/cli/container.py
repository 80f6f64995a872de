"""`serve`, which SageMaker runs in the container."""

import os
import sys
from pathlib import Path

import typer

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.core.libraries import importing


def serve() -> None:
    """Serve /opt/ml/model, or the Hub model in HF_MODEL_ID, on 0.0.0.0:8080. For flags, use `sagemaker-hf serve`."""
    with importing():
        import uvloop

        from sagemaker_hf_inference.server import lifecycle
        from sagemaker_hf_inference.server.models.specs import specs_for

    settings = common.start(sys.stdout)
    source = settings.model_id or str(Path(settings.base_dir, "model").absolute())
    starts_empty = settings.multi_model or (
        settings.management_port and not settings.model_id and not any(Path(source).glob("*"))
    )
    specs = specs_for([] if starts_empty or settings.models else [source], settings)
    # SageMaker sets this one for a multi-model endpoint. It sends no key, and lets no caller reach /models.
    on_sagemaker = os.environ.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"
    uvloop.run(lifecycle.serve(specs, settings, settings.host or "0.0.0.0", on_sagemaker=on_sagemaker))


def main() -> None:
    if not sys.argv[1:]:  # typer takes 0.1 s to get ready, and has only to print the help or refuse an argument
        common.without_traceback(serve)()
        return
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(common.without_traceback(serve))
    app()
