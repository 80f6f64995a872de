"""`sagemaker-hf check`."""

import sys
from dataclasses import replace
from typing import Annotated

from typer import Option

from sagemaker_hf_inference.cli import common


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
    patches: Annotated[bool, Option("--patches", help="List the server's changes to other libraries.")] = False,
) -> None:
    """Load a model as the server would, and say which script, hooks, task and engine it gets, or what is wrong.

    With --samples, also run a script on them, to see whether it repeats its answers and whether --batch-hooks suits it.
    """
    from sagemaker_hf_inference.tools.check import check_script, describe, findings, patch_table

    flags = {"task": task, "code": code, "engine": engine, "precision": precision, "batch_hooks": batch_hooks}
    settings = common.start(sys.stderr, quiet=True, revision=revision, samples=samples, **flags)
    description = describe(model, replace(settings, samples=None) if content_type else settings)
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
