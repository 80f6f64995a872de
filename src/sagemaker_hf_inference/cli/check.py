"""`sagemaker-hf check`."""

import sys
from dataclasses import replace
from typing import Annotated

from typer import Option

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.tools.check import describe, findings


def check(
    model: common.Model,
    revision: common.Revision = None,
    task: common.Task = None,
    code: common.Code = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    samples: common.Samples = None,
    content_type: Annotated[
        str | None,
        Option(help="Send a script each line of --samples as it stands, with this type.", show_default="JSON"),
    ] = None,
    batch_hooks: common.BatchHooks = None,
) -> None:
    """Load a model as the server would, and say which script, hooks, task and engine it gets, or what is wrong.

    With --samples, also run a script on them alone and overlapped, to see whether --batch-hooks suits it.
    """
    flags = {"task": task, "code": code, "engine": engine, "precision": precision, "batch_hooks": batch_hooks}
    settings = common.start(sys.stderr, quiet=True, revision=revision, samples=samples, **flags)
    description = describe(model, replace(settings, samples=None) if content_type else settings)
    _print(findings(model, description, settings))
    if settings.samples and (description.overlaps or description.why_unbatched):
        from sagemaker_hf_inference.tools.overlap_check import check_overlap

        verdict = check_overlap(model, settings, content_type)
        _print(verdict.findings)
        if description.overlaps and not verdict.is_safe:
            sys.exit("Error: As it is set up, the script would give wrong answers.")


def _print(lines: dict[str, str]) -> None:
    for name, value in lines.items():
        print(f"{name:<12} {value}", flush=True)
