"""`sagemaker-hf package`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.tools.check import describe


def package(
    model: Annotated[str, Argument(metavar="DIR", help="The model's folder, or a Hub id.", show_default=False)],
    output: Annotated[Path, Option(dir_okay=False)] = Path("model.tar.gz"),
    task: common.Task = None,
    code: common.Code = None,
    check: Annotated[bool, Option(help="Load it first. Turn this off for a model that needs other hardware.")] = True,
) -> None:
    """Check a model and write the model.tar.gz that SageMaker takes; the same files give the same bytes."""
    from sagemaker_hf_inference.models import archive
    from sagemaker_hf_inference.models.source import fetch

    settings = common.start(sys.stderr, quiet=True, task=task, code=code)
    if check:
        try:
            describe(model, settings)
        except StartupError as error:
            raise StartupError(
                f"{error}\nNothing was written. If it can only load elsewhere, add --no-check."
            ) from None
    with tempfile.TemporaryDirectory() as scratch:
        local = fetch(model, settings, Path(scratch))
        archive.pack(Path(local.folder), output, local.script)
    flags = f"--task {settings.task} " if settings.task else ""
    flags += "--name NAME --role ROLE --image IMAGE --instance-type ml.c7i.xlarge --dry-run"
    print(f"Wrote {output}, {output.stat().st_size / 1e6:.1f} MB. Next:\n  sagemaker-hf deploy {output} {flags}")
