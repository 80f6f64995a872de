"""`check` gives the reason why a folder would not be served."""

import re

import pytest

from tests.support.faulty_folders import FAULTS
from tests.support.servers import run_cli

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fault", list(FAULTS)[::5])  # tests/unit/test_weights.py loads them all
def test_check_reports_a_refusal(tmp_path, fault):
    save, task, words = FAULTS[fault]
    save(tmp_path)
    result = run_cli("check", tmp_path, HF_TASK=task, SAGEMAKER_HF_ENGINE="torch")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert re.search(words, result.stderr)
