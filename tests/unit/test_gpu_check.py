"""That `scripts/gpu-check` can tell a wrong answer."""

import numpy as np
import pytest
import torch

from benchmarks.gpu_check.judging import CheckFailedError, same_choices, same_vectors
from tests.support import models

pytestmark = pytest.mark.slow


def test_vectors_that_drift_or_are_crossed_fail():
    reference = 1 + np.eye(3) / 100
    same_vectors(reference + 1e-4, reference)
    with pytest.raises(CheckFailedError, match="drift 1"):
        same_vectors(reference + 0.1, reference)
    with pytest.raises(CheckFailedError, match="another input's"):
        same_vectors(reference[::-1], reference, is_half=True)


def test_tokens_that_the_cpu_would_not_write_fail():
    model = models.tiny("LlamaForCausalLM", num_key_value_heads=2)
    written = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, do_sample=False)[0, 2:].tolist()
    same_choices(model, [[5, 6]], [written], is_half=False)
    with pytest.raises(CheckFailedError):
        same_choices(model, [[5, 7]], [written], is_half=True)
