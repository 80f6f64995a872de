"""`sagemaker-hf optimize`."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.models.contents import is_junk

if TYPE_CHECKING:
    from sagemaker_hf_inference.tools.trials import Trial
    from sagemaker_hf_inference.workers.link import Assignment
    from sagemaker_hf_inference.workers.supervisor import Supervisor


_OPENVINO_MARGIN = 1.25


def optimize(
    model: common.Model,
    output: Annotated[Path, Option(metavar="DIR", help="A new folder, to serve or package in the model's place.")],
    samples: common.Samples = None,
    task: common.Task = None,
    code: common.Code = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
) -> None:
    """Compare engines and precisions, and write a folder with the fastest at --precision, ready compiled."""
    from dataclasses import replace

    import uvloop

    from sagemaker_hf_inference import hardware
    from sagemaker_hf_inference.models import optimized
    from sagemaker_hf_inference.models.requirements import with_packages
    from sagemaker_hf_inference.models.source import fetch
    from sagemaker_hf_inference.workers.link import Assignment
    from sagemaker_hf_inference.workers.supervisor import Supervisor

    settings = common.start(
        sys.stderr, quiet=True, task=task, code=code, engine=engine, precision=precision, samples=samples
    )
    if output.exists() and (not output.is_dir() or not all(is_junk(one.name) for one in output.iterdir())):
        raise StartupError(f"{output} is in the way. Name a new or empty folder in --output.")
    with closing(Supervisor(output=sys.stderr.fileno())) as supervisor:
        scratch = supervisor.scratch
        local = with_packages(fetch(model, settings, scratch), settings, scratch, supervisor.watching)
        threads, for_trials = settings.threads or hardware.cpu_count(), replace(settings, cache=str(scratch))
        trials = uvloop.run(_run(Assignment(settings.name, local, for_trials, str(scratch), threads), supervisor))
        print(_table(trials))
        best = _best(trials, settings.engine, settings.precision or "fp32")
        choice = {"engine": best.engine, "precision": best.precision, "task": settings.task}
        optimized.write(local, output.resolve(), map(Path, best.folders), **choice)
    print(f"\nWrote {best.engine} at {best.precision}. Next: sagemaker-hf serve {output}")


async def _run(assignment: "Assignment", supervisor: "Supervisor") -> list["Trial"]:
    import msgspec

    from sagemaker_hf_inference.tools import trials
    from sagemaker_hf_inference.workers import link

    report = supervisor.scratch / "trials"
    report.write_bytes(link.encode(assignment))
    process = await supervisor.spawn([sys.executable, "-m", trials.__name__, str(report)], os.environ)
    if status := await process.wait():
        raise StartupError(f"Compiling ended with status {status}; see above for why.")
    outcome = msgspec.msgpack.decode(report.read_bytes(), type=list[trials.Trial] | str)
    if isinstance(outcome, str):
        raise StartupError(outcome)
    return outcome


def _table(trials: list["Trial"]) -> str:
    lines = [f"{'Engine':<12}{'Precision':<11}{'ms alone':>9}{'Inputs/s':>10}{'Speed':>7}  {'Drift':<9}Agreement"]
    for trial in trials:
        result = f"not usable: {trial.failure}"
        if not trial.failure:
            ratio = trial.per_second / trials[0].per_second
            result = (
                f"{trial.milliseconds:>9.1f}{trial.per_second:>10.0f}{ratio:>6.1f}x  {trial.drift:<9.2g}{trial.same}"
            )
        lines.append(f"{trial.engine:<12}{trial.precision:<11}{result}")
    return "\n".join(lines)


def _best(trials: list["Trial"], engine: str | None, precision: str) -> "Trial":
    usable = [trial for trial in trials if not trial.failure and engine in (None, "auto", trial.engine)]
    if fitting := [trial for trial in usable if trial.precision == precision]:
        # OpenVINO needs much more memory, so it must win by more than a measurement's noise.
        return max(
            fitting, key=lambda trial: trial.per_second / (_OPENVINO_MARGIN if trial.engine == "openvino" else 1)
        )
    raise StartupError(f"Nothing was written, as {engine or 'every engine'} fails at {precision}. Choose a usable row.")
