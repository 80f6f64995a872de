"""`check` gives the reason why a folder would not be served, and runs none of its files unasked."""

import re
from contextlib import closing

import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import fetch
from sagemaker_hf_inference.tools.local_model import run_in_process
from sagemaker_hf_inference.workers.link import Assignment
from sagemaker_hf_inference.workers.supervisor import Supervisor
from tests.support.faulty_folders import FAULTS
from tests.support.models import tiny
from tests.support.servers import run_cli

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fault", list(FAULTS)[::5])  # tests/unit/test_weights.py loads them all
def test_check_reports_a_refusal(tmp_path, fault):
    save, task, words = FAULTS[fault]
    save(tmp_path)
    result = run_cli("check", tmp_path, HF_TASK=task, SAGEMAKER_HF_ENGINE="torch")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert re.search(words, result.stderr)


def test_a_trial_cannot_import_from_a_model_with_no_script(tmp_path, capfd):
    """`optimize` and `check --samples` work in the model's folder, where a file could stand in for any library."""
    tiny("BertForSequenceClassification", tmp_path)
    (tmp_path / "stowaway.py").write_text("def run(service): pass")
    settings = Settings.read({}, engine="torch")
    with closing(Supervisor()) as supervisor:
        model = fetch(str(tmp_path), settings, supervisor.scratch)
        assignment = Assignment("model", model, settings, str(supervisor.scratch), 1)
        with pytest.raises(StartupError, match="ended with status 1"):
            run_in_process("stowaway:run", assignment, supervisor=supervisor, seconds=300)
    assert "No module named 'stowaway'" in capfd.readouterr().err
