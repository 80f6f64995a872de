"""Make the installed transformers do what scripts and requests written for the 4 series expect of it."""

import sys
from typing import Any

from sagemaker_hf_inference.tasks.after_import import after_import
from sagemaker_hf_inference.tasks.compat import without_torch


def _mend_pipelines(pipelines: Any) -> None:
    if sys.modules["transformers"].__version__.startswith("4."):
        without_torch.mend_pipelines(pipelines)
        return
    from sagemaker_hf_inference.tasks.compat import dropped, spellings

    dropped.restore(pipelines)
    spellings.restore(pipelines)


def install() -> None:
    after_import("transformers.pipelines", _mend_pipelines)
    after_import("transformers.modeling_tf_pytorch_utils", without_torch.mend_weight_reading)
