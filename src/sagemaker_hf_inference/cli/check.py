"""`sagemaker-hf check`."""

import sys

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.tools.check import findings


def check(
    model: common.Model,
    task: common.Task = None,
    code: common.Code = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    samples: common.Samples = None,
) -> None:
    """Load a model as the server would, and say which script, hooks, task and engine it gets, or what is wrong."""
    settings = common.start(
        sys.stderr, quiet=True, task=task, code=code, engine=engine, precision=precision, samples=samples
    )
    for name, value in findings(model, settings).items():
        print(f"{name:<12} {value}")
