"""`sagemaker-hf optimize`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sagemaker_hf_inference.cli import common

if TYPE_CHECKING:
    from sagemaker_hf_inference.tools.trial import Trial


def optimize(
    model: common.Model,
    output: Annotated[Path, Option(metavar="DIR", help="A new folder, to serve or package in the model's place.")],
    samples: common.Samples = None,
    revision: common.Revision = None,
    task: common.Task = None,
    code: common.Code = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
) -> None:
    """Compare engines and precisions, and write a folder with the fastest at --precision, ready compiled."""
    from sagemaker_hf_inference.tools import optimize as tool

    flags = {"task": task, "code": code, "engine": engine, "precision": precision}
    settings = common.start(sys.stderr, quiet=True, revision=revision, samples=samples, **flags)
    best = tool.optimize(model, output, settings, lambda trials: print(_table(trials)))
    print(f"\nWrote {best.engine} at {best.precision}. Next: sagemaker-hf serve {shlex.quote(str(output))}")


def _table(trials: list["Trial"]) -> str:
    rate = "Tokens/s" if trials[0].generates else "Inputs/s"
    lines = [f"{'Engine':<13}{'Precision':<11}{'ms alone':>9}{rate:>10}{'Speed':>7}  {'Drift':<9}Agreement"]
    for trial in trials:
        result = f"not usable: {trial.failure}"
        if not trial.failure:
            ratio = trial.per_second / trials[0].per_second
            result = (
                f"{trial.milliseconds:>9.1f}{trial.per_second:>10.0f}{ratio:>6.1f}x  {trial.drift:<9.2g}{trial.same}"
            )
        lines.append(f"{trial.engine:<13}{trial.precision:<11}{result}")
    return "\n".join(lines)
