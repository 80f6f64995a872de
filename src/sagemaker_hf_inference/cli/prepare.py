"""`sagemaker-hf check`, `optimize` and `package`, which prepare a model for serving."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sagemaker_hf_inference.cli import common

if TYPE_CHECKING:
    from sagemaker_hf_inference.tools.optimize import Benchmark


@common.with_settings(*common.MODEL_SETTINGS, "samples", "batch_hooks", "adapters")
def check(
    model: common.Model,
    content_type: Annotated[str | None, Option(help="Send each line of --samples as it is, with this type.")] = None,
    patches: Annotated[bool, Option("--patches", help="List the server's changes to other libraries.")] = False,
    **flags: Any,
) -> None:
    """Load a model as the server would, and say which script, hooks, task and engine it gets, or what is wrong.

    With --samples, also run a script on them, to see whether it repeats its answers and whether --batch-hooks suits it.
    """
    from sagemaker_hf_inference.tools.check import check_script, describe, findings, patch_table

    settings = common.start(**flags)
    description = describe(model, replace(settings, samples=None) if content_type else settings, with_each_adapter=True)
    lines, error = findings(model, description, settings), None
    if settings.samples and description.script:
        verdict = check_script(model, description, settings, content_type)
        lines, error = lines | verdict.findings, verdict.error
    for name, value in lines.items():
        print(f"{name:<12} {value}", flush=True)
    if patches:
        print("", *patch_table(description.patches), sep="\n", flush=True)
    if error:
        sys.exit(f"Error: {error}")


@common.with_settings(*common.MODEL_SETTINGS, "samples", "adapters", "expect_adapters")
def optimize(
    model: common.Model,
    output: Annotated[Path, Option(metavar="DIR", help="A new folder, to serve or package in the model's place.")],
    **flags: Any,
) -> None:
    """Compare engines and precisions, and write a folder with the fastest at --precision, ready compiled."""
    from sagemaker_hf_inference.tools import optimize as tool

    best = tool.optimize(model, output, common.start(**flags), _print_results)
    print(f"\nWrote {best.engine} at {best.precision}. Next: sagemaker-hf serve {shlex.quote(str(output))}")


def _print_results(results: list["Benchmark"]) -> None:
    rate = "Tokens/s" if results[0].generates else "Inputs/s"
    print(f"{'Engine':<13}{'Precision':<11}{'ms alone':>9}{rate:>10}{'Speed':>7}  {'Drift':<9}Agreement")
    for one in results:
        result = f"not usable: {one.failure}"
        if not one.failure:
            ratio = one.per_second / results[0].per_second
            result = f"{one.milliseconds:>9.1f}{one.per_second:>10.0f}{ratio:>6.1f}x  {one.drift:<9.2g}{one.same}"
        print(f"{one.engine:<13}{one.precision:<11}{result}")


@common.with_settings("revision", "task", "code", "adapters")
def package(
    model: Annotated[str, Argument(metavar="DIR", help="The model's folder, or a Hub id.", show_default=False)],
    output: Annotated[Path | None, Option(dir_okay=False, show_default="model.tar.gz")] = None,
    check: Annotated[bool, Option(help="Load it first. Turn this off for a model that needs other hardware.")] = True,
    exclude: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave out such as '*.csv' or data/; may be repeated.")
    ] = None,
    include: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Keep what would be left out, such as a checkpoint.")
    ] = None,
    **flags: Any,
) -> None:
    """Check a model and write the model.tar.gz that SageMaker takes; the same files give the same bytes."""
    from sagemaker_hf_inference.models.contents import Selection
    from sagemaker_hf_inference.tools import packaging

    settings = common.start(**flags)
    output = packaging.package(model, output, settings, Selection(exclude or (), include or ()), checks=check)
    more = f"--task {settings.task} " if settings.task else ""
    more += "--name NAME --role ROLE --instance-type ml.c7i.xlarge --dry-run"
    print(f"Wrote {output}, {output.stat().st_size / 1e6:.1f} MB. Next:")
    print(f"  sagemaker-hf deploy {shlex.quote(str(output))} {more}")
