"""`sagemaker-hf package`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sagemaker_hf_inference.cli import common


def package(
    model: Annotated[str, Argument(metavar="DIR", help="The model's folder, or a Hub id.", show_default=False)],
    output: Annotated[Path | None, Option(dir_okay=False, show_default="model.tar.gz")] = None,
    revision: common.Revision = None,
    task: common.Task = None,
    code: common.Code = None,
    check: Annotated[bool, Option(help="Load it first. Turn this off for a model that needs other hardware.")] = True,
    exclude: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave out such as '*.csv' or data/; may be repeated.")
    ] = None,
    include: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Keep what would be left out, such as a checkpoint.")
    ] = None,
) -> None:
    """Check a model and write the model.tar.gz that SageMaker takes; the same files give the same bytes."""
    from sagemaker_hf_inference.models.contents import Selection
    from sagemaker_hf_inference.tools import packaging

    settings = common.start(sys.stderr, quiet=True, revision=revision, task=task, code=code)
    output = packaging.package(model, output, settings, Selection(exclude or (), include or ()), checks=check)
    flags = f"--task {settings.task} " if settings.task else ""
    flags += "--name NAME --role ROLE --image IMAGE --instance-type ml.c7i.xlarge --dry-run"
    print(f"Wrote {output}, {output.stat().st_size / 1e6:.1f} MB. Next:")
    print(f"  sagemaker-hf deploy {shlex.quote(str(output))} {flags}")
