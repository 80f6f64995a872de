"""Cast a PyTorch model to half precision, once that is seen to keep its answers."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

from sagemaker_hf_inference.engines.backends.eager import TorchEngine, eager_engine
from sagemaker_hf_inference.engines.base import Arrays, CompileError, Engine
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import compare, reference_answers

logger = logging.getLogger(__name__)


def halved_engine(model: Any, samples: Sequence[Arrays], *, count_ties: bool) -> Engine:
    """Cast the model where it lies, once a copy has shown that this keeps its answers."""
    import torch

    original = eager_engine(model, samples)
    rows, answers = reference_answers(original, samples)
    # fp16 is the finer of the two, but overflows in some models, and processors have only bf16.
    for dtype in (torch.float16, torch.bfloat16) if original.on_accelerator else (torch.bfloat16,):
        agreement = compare(answers, run_all(TorchEngine(copy.deepcopy(model).to(dtype), original.signature), rows))
        if agreement.holds_for("half", count_ties=count_ties):
            logger.info("Checked against the original model: %s%s", agreement, agreement.reason_at("half"))
            return TorchEngine(model.to(dtype), original.signature)
    raise CompileError(f"its answers differ from the original's ({agreement})")
