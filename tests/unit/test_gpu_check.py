"""That `scripts/gpu-check` can tell a wrong answer, and fails soon and with its cause."""

import io
import json
import time

import numpy as np
import pytest
import torch

from benchmarks import contenders
from benchmarks.gpu_check import kit, parts, scripts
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


def test_a_server_that_only_answers_with_errors_fails_at_once_with_its_log(tmp_path):
    folder = models.with_script(tmp_path, "def load_fn(d): return 1\ndef predict_fn(data, model): return 1 / 0")
    failure = pytest.raises(SystemExit, match=r"(?s)answers 500.*The log of it ends.*ZeroDivisionError")
    with failure, contenders.started(contenders.ours("it", folder, "--workers", "1"), {}):
        pass


def test_a_part_that_hangs_is_stopped_and_the_next_one_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(scripts, "overlapped", lambda scratch: time.sleep(60))
    monkeypatch.setattr(scripts, "awaiting", lambda scratch: ["right"])
    monkeypatch.setitem(parts.PARTS, "script", ("scripts:overlapped", 1))
    report = io.StringIO()
    assert not parts.run(["script", "async"], tmp_path, 1, report)
    _, hung, right, *_ = map(json.loads, report.getvalue().splitlines())
    assert (hung["outcome"], hung["text"][:18], right["text"]) == ("FAIL", "not done after 1 s", "right")


def test_a_kit_for_another_python_is_refused(tmp_path):
    (tmp_path / "python-3.2.tar.xz").touch()
    with pytest.raises(SystemExit, match="no kit for this Python"):
        kit.use(tmp_path, tmp_path)
